package server

import (
	"encoding/json"
	"iter"
	"reflect"
	"strings"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// schema is a JSON Schema. It lists no enum and allows further properties, since later releases add both.
type schema struct {
	Ref         string            `json:"$ref,omitempty"`
	Type        string            `json:"type,omitempty"`
	Format      string            `json:"format,omitempty"`
	Description string            `json:"description,omitempty"`
	Items       *schema           `json:"items,omitempty"`
	Properties  map[string]schema `json:"properties,omitempty"`
	Required    []string          `json:"required,omitempty"`
	Values      *schema           `json:"additionalProperties,omitempty"`
}

const schemaRef = "#/components/schemas/"

// schemas maps the names of the api package's structs to their schemas.
type schemas map[string]schema

// of describes how encoding/json writes a type, and adds the structs that it refers to.
func (s schemas) of(t reflect.Type) schema {
	switch t {
	case reflect.TypeFor[time.Time]():
		return schema{Type: "string", Format: "date-time"}
	case reflect.TypeFor[api.Duration]():
		return schema{Type: "string", Format: "go-duration", Description: `A duration such as "90s" or "2h".`}
	case reflect.TypeFor[api.Labels]():
		return s.of(reflect.TypeFor[map[string]string]())
	case reflect.TypeFor[json.RawMessage]():
		return schema{}
	}
	switch kind := t.Kind(); {
	case kind == reflect.Pointer:
		return s.of(t.Elem())
	case kind == reflect.String:
		return schema{Type: "string"}
	case kind == reflect.Bool:
		return schema{Type: "boolean"}
	case kind >= reflect.Int && kind <= reflect.Uint64:
		return schema{Type: "integer"}
	case kind == reflect.Float64:
		return schema{Type: "number"}
	case kind == reflect.Slice:
		return schema{Type: "array", Items: new(s.of(t.Elem()))}
	case kind == reflect.Map:
		return schema{Type: "object", Values: new(s.of(t.Elem()))}
	case kind != reflect.Struct:
		return schema{}
	case t.PkgPath() != reflect.TypeFor[api.Result]().PkgPath():
		return s.object(t)
	}
	if _, known := s[t.Name()]; !known {
		s[t.Name()] = schema{} // The placeholder ends the recursion for a struct that contains itself.
		s[t.Name()] = s.object(t)
	}
	return schema{Ref: schemaRef + t.Name()}
}

func (s schemas) object(t reflect.Type) schema {
	object := schema{Type: "object", Properties: map[string]schema{}}
	for member := range s.members(t) {
		if object.Properties[member.Name] = member.Schema; member.Required {
			object.Required = append(object.Required, member.Name)
		}
	}
	return object
}

// members yields a struct's fields in order. A field is required unless its tag has omitempty or omitzero.
func (s schemas) members(t reflect.Type) iter.Seq[content] {
	return func(yield func(content) bool) {
		for _, field := range reflect.VisibleFields(t) {
			name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
			if name != "" && name != "-" && !yield(content{name, s.of(field.Type), !strings.Contains(options, "omit")}) {
				return
			}
		}
	}
}
