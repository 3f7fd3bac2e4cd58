package console

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v3"

	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
)

// writeYAML writes the fields that -o json shows, in a form that is safe for a terminal.
func writeYAML(out *bytes.Buffer, value any) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	var document yaml.Node
	if err := yaml.Unmarshal([]byte(escapeForYAML(string(text))), &document); err != nil {
		return err
	}
	var block strings.Builder
	enc := yaml.NewEncoder(&block)
	enc.SetIndent(2)
	if err := errors.Join(useBlockStyle(&document), enc.Encode(&document), enc.Close()); err != nil {
		return err
	}
	out.WriteString(escapeForYAML(block.String()))
	return nil
}

// useBlockStyle drops JSON's brackets and quotes. A string that is not printable keeps its double quotes, which allow escapes.
func useBlockStyle(node *yaml.Node) error {
	if node.Tag == "!!str" {
		if render.Escape(node.Value) != node.Value {
			return nil
		}
		return node.Encode(node.Value) // This keeps the quotes of a string such as "on" or "010".
	}
	node.Style = 0
	for _, child := range node.Content {
		if err := useBlockStyle(child); err != nil {
			return err
		}
	}
	return nil
}

// escapeForYAML is needed because the YAML encoder lets bidirectional overrides through, and the decoder rejects control characters.
func escapeForYAML(text string) string {
	var safe strings.Builder
	for _, r := range text {
		if r == '\n' || unicode.IsPrint(r) {
			safe.WriteRune(r)
		} else {
			fmt.Fprintf(&safe, `\U%08x`, r)
		}
	}
	return safe.String()
}
