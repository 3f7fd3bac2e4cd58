package e2e

import (
	"encoding/json"
	"maps"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
)

// This file sends the packaged dashboard's queries to Prometheus, as Grafana would.

type dashboard struct {
	Templating struct {
		List []struct{ Name, Type, Query, Regex, AllValue string }
	}
	Panels []struct {
		Title   string
		Targets []struct{ Expr, LegendFormat string }
	}

	scene *scene
	// variables have the values that the viewer has chosen.
	variables map[string]string
	// checked has the queries that have returned data.
	checked map[string]bool
}

// openDashboard starts with all teams of the label team.
func (s *scene) openDashboard() *dashboard {
	s.Helper()
	d := &dashboard{scene: s, checked: map[string]bool{}, variables: map[string]string{"__range": "1h", "__rate_interval": "1h", "team_label": "label_team"}}
	s.must(json.Unmarshal([]byte(s.Exec("cat", "/usr/share/gpuhotplug/grafana-dashboard.json")), d))
	for _, variable := range d.Templating.List {
		if variable.AllValue != "" {
			d.variables[variable.Name] = variable.AllValue
		}
	}
	return d
}

// with returns a view of the dashboard in which a variable has another value.
func (d *dashboard) with(variable, value string) *dashboard {
	view := *d
	view.variables = maps.Clone(d.variables)
	view.variables[variable] = value
	return &view
}

func (d *dashboard) expand(text string) string {
	return os.Expand(text, func(name string) string {
		value, known := d.variables[name]
		if !known {
			d.scene.Fatalf("%s uses the unknown variable %s", text, name)
		}
		return value
	})
}

// await waits until each of a panel's queries has its wanted result.
func (d *dashboard) await(title string, want ...series) {
	s := d.scene
	s.Helper()
	for _, panel := range d.Panels {
		if panel.Title != title || len(panel.Targets) != len(want) {
			continue
		}
		for i, target := range panel.Targets {
			query, legend := d.expand(target.Expr), d.expand(target.LegendFormat)
			s.Await("the panel "+title+" is as expected", func() error { return s.checkQuery(query, legend, want[i]) })
			d.checked[target.Expr] = d.checked[target.Expr] || len(want[i]) > 0
		}
		return
	}
	s.Fatalf("there is no panel %q with %d queries", title, len(want))
}

// variableQuery matches Grafana's label_names(METRIC) and label_values(METRIC, LABEL).
var variableQuery = regexp.MustCompile(`^(?:label_names\((\w+)\)|label_values\((\w+), (\w+)\))$`)

// wantChoices checks what a variable offers.
func (d *dashboard) wantChoices(name string, want ...string) {
	s := d.scene
	s.Helper()
	var choices []string
	for _, variable := range d.Templating.List {
		if call := variableQuery.FindStringSubmatch(d.expand(variable.Query)); variable.Name == name && call != nil {
			path := "labels"
			if call[3] != "" {
				path = "label/" + call[3] + "/values"
			}
			s.must(s.askPrometheus(path, url.Values{"match[]": {call[1] + call[2]}}, &choices))
			filter := regexp.MustCompile(strings.Trim(variable.Regex, "/"))
			choices = slices.DeleteFunc(choices, func(choice string) bool { return !filter.MatchString(choice) })
			d.checked[variable.Query] = true
		}
	}
	s.must(equal("the choices of "+name, choices, want))
}

// wantAllChecked keeps a new query from going untested.
func (d *dashboard) wantAllChecked() {
	d.scene.Helper()
	for _, panel := range d.Panels {
		for _, target := range panel.Targets {
			if !d.checked[target.Expr] {
				d.scene.Errorf("the panel %q was not seen with data from %s", panel.Title, target.Expr)
			}
		}
	}
	for _, variable := range d.Templating.List {
		if variable.Type == "query" && !d.checked[variable.Query] {
			d.scene.Errorf("the variable %s was not checked", variable.Name)
		}
	}
}
