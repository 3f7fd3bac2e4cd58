package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strconv"
)

// This file runs a real Prometheus on the node, which scrapes the daemon and evaluates the packaged rules.

const prometheusAddress = "127.0.0.1:9090"

var legendLabel = regexp.MustCompile(`\{\{\w+\}\}`)

// startPrometheus returns once the first scrape has succeeded. The server stops when the scenario ends.
func (s *scene) startPrometheus() {
	s.Helper()
	if s.Try("prometheus", "--version").Exit != 0 {
		s.Fatal("the node has no Prometheus: run test/node/install --all")
	}
	s.WriteFile("/tmp/prometheus.yaml", `
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [/usr/share/gpuhotplug/prometheus-rules.yaml]
scrape_configs:
  - job_name: gpuhotplug
    static_configs: [{targets: ["127.0.0.1:`+metricsPort+`"], labels: {instance: `+s.Node.Name+`}}]
`)
	s.Exec("systemd-run", "--unit", "test-prometheus", "--collect", "prometheus", "--config.file", "/tmp/prometheus.yaml",
		"--storage.tsdb.path", "/tmp/prometheus", "--web.listen-address", prometheusAddress)
	s.Cleanup(func() { s.Sh(`systemctl stop test-prometheus; rm -r /tmp/prometheus`) })
	s.Await("Prometheus scrapes the daemon", func() error { return s.checkQuery("up", "{{job}}", series{"gpuhotplug": exactly(1)}) })
}

// askPrometheus decodes the data of an answer of the HTTP API.
func (s *scene) askPrometheus(path string, params url.Values, data any) error {
	response, err := s.HTTP().Get("http://" + prometheusAddress + "/api/v1/" + path + "?" + params.Encode())
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer := struct {
		Status, Error string
		Data          any
	}{Data: data}
	if err := json.NewDecoder(response.Body).Decode(&answer); err != nil || answer.Status != "success" {
		return fmt.Errorf("%s %v: %s: %s", path, params, response.Status, answer.Error)
	}
	return nil
}

// bounds are the least and the greatest acceptable value.
type bounds struct{ low, high float64 }

func exactly(value float64) bounds { return bounds{value, value} }
func upTo(high float64) bounds     { return bounds{1e-9, high} }

// series is a query's result, by legend.
type series map[string]bounds

// checkQuery returns an error unless the query has exactly the wanted series. legend names a series as in Grafana.
func (s *scene) checkQuery(query, legend string, want series) error {
	var data struct {
		Result []struct {
			Metric map[string]string
			Value  [2]any
		}
	}
	if err := s.askPrometheus("query", url.Values{"query": {query}}, &data); err != nil {
		return err
	}
	var names []string
	for _, sample := range data.Result {
		name := legendLabel.ReplaceAllStringFunc(legend, func(label string) string { return sample.Metric[label[2:len(label)-2]] })
		value, err := strconv.ParseFloat(fmt.Sprint(sample.Value[1]), 64)
		if b, wanted := want[name]; wanted && (err != nil || !(value >= b.low && value <= b.high)) {
			return fmt.Errorf("%s: %q is %v, want %v", query, name, sample.Value[1], b)
		}
		names = append(names, name)
	}
	return equal(query, names, slices.Collect(maps.Keys(want)))
}

// awaitAlerts waits until exactly these alerts are active. Each is written as "NAME STATE", without the prefix GPUHotplug.
func (s *scene) awaitAlerts(alerts ...string) {
	s.Helper()
	want := series{}
	for _, alert := range alerts {
		want["GPUHotplug"+alert] = exactly(1)
	}
	s.Await("the expected alerts are active", func() error {
		return s.checkQuery("max by (alertname, alertstate) (ALERTS)", "{{alertname}} {{alertstate}}", want)
	})
}
