package console

import (
	"fmt"
	"slices"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
)

// These are the values of -o.
const (
	Table = "table"
	Wide  = "wide"
	JSON  = "json"
	YAML  = "yaml"
)

// Formats returns the values of -o.
func Formats() []string { return []string{Table, Wide, JSON, YAML} }

// IsStructured reports whether stdout is for a program to read.
func (c *Console) IsStructured() bool { return c.Output == JSON || c.Output == YAML }

// Print writes result as JSON or YAML, or writes its tables, depending on -o.
func (c *Console) Print(result any, tables ...render.Table) {
	if c.IsStructured() {
		c.PrintValue(result)
		return
	}
	for i, t := range slices.DeleteFunc(tables, func(t render.Table) bool { return len(t) == 0 }) {
		if i > 0 {
			c.Out.WriteByte('\n')
		}
		t.Write(&c.Out, render.WantsColour(c.stdout))
	}
}

// PrintWarnings writes warnings to stderr.
func (c *Console) PrintWarnings(warnings []api.Warning) {
	for _, warning := range warnings {
		c.Notef("warning: %s (%s)", warning.Message, warning.Code)
	}
}

// PrintValue prints JSON or YAML.
func (c *Console) PrintValue(value any) { c.encode(value, "  ") }

// PrintStreamValue prints one of several values, as a line of JSON or as a YAML document.
func (c *Console) PrintStreamValue(value any) {
	if c.Output == YAML {
		c.Out.WriteString("---\n")
	}
	c.encode(value, "")
}

func (c *Console) encode(value any, jsonIndent string) {
	var err error
	if c.Output == YAML {
		err = writeYAML(&c.Out, value)
	} else {
		err = render.JSON(&c.Out, value, jsonIndent)
	}
	if err != nil {
		c.Fail(err)
	}
}

// Notef writes one line to stderr.
func (c *Console) Notef(format string, args ...any) {
	fmt.Fprintln(&c.Notes, render.Escape(fmt.Sprintf(format, args...)))
}
