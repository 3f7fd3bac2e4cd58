package api

import "encoding/json"

// Labels are some of a pod's labels. In JSON they are an object. Unlike a map, they keep an [Attachment] comparable.
type Labels struct{ encoded string }

// NewLabels copies a map.
func NewLabels(labels map[string]string) Labels {
	if len(labels) == 0 {
		return Labels{}
	}
	text, _ := json.Marshal(labels) // a map of strings always encodes, and its keys are sorted
	return Labels{string(text)}
}

// Map returns a new map of the labels, or nil if there are none.
func (l Labels) Map() (labels map[string]string) {
	_ = json.Unmarshal([]byte(l.encoded), &labels) // only the zero value fails
	return labels
}

// Equal is the same as ==. It lets packages such as go-cmp compare the type.
func (l Labels) Equal(other Labels) bool { return l == other }

// MarshalJSON implements [json.Marshaler].
func (l Labels) MarshalJSON() ([]byte, error) {
	if l.encoded == "" {
		return []byte("{}"), nil
	}
	return []byte(l.encoded), nil
}

// UnmarshalJSON implements [json.Unmarshaler].
func (l *Labels) UnmarshalJSON(text []byte) error {
	var labels map[string]string
	if err := json.Unmarshal(text, &labels); err != nil {
		return err
	}
	*l = NewLabels(labels)
	return nil
}
