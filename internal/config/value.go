package config

import (
	"errors"
	"fmt"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

// kind returns the setting's type in the file. A string is accepted for every setting.
func (s setting) kind() unstable.Kind {
	switch s.key {
	case namespacesKey, labelsKey:
		return unstable.Array
	case podCapKey, namespaceCapKey, oversubscriptionKey:
		return unstable.Integer
	}
	return unstable.String
}

// text converts a value from the file to the text that the setting's flag would take.
func (s setting) text(value *unstable.Node) (string, error) {
	switch kind := s.kind(); {
	case value.Kind == unstable.String:
	case kind == unstable.Array:
		return commaSeparated(value)
	case value.Kind == unstable.Integer, value.Kind == unstable.Float: // Examples: cpu = 0.05, max_ttl = 0, metrics_address = 9479.
	case kind == unstable.Integer:
		return "", fmt.Errorf("the value must be a whole number, such as %s", s.value)
	case s.value == "":
		return "", errors.New("the value must be a string in quotes")
	default:
		return "", fmt.Errorf("the value must be a string in quotes, such as %q", s.value)
	}
	return string(value.Data), nil
}

func commaSeparated(list *unstable.Node) (string, error) {
	notNames := errors.New(`the value must be a list of names in quotes, such as ["ml", "research"]`)
	if list.Kind != unstable.Array {
		return "", notNames
	}
	var names []string
	for items := list.Children(); items.Next(); {
		item := items.Node()
		if item.Kind != unstable.String || len(item.Data) == 0 {
			return "", notNames
		}
		names = append(names, string(item.Data))
	}
	return strings.Join(names, ","), nil
}
