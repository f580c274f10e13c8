package mcp

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// The types of arguments. Clients and models send numbers and booleans as
// strings and the other way round, and each of these takes what is unambiguous.
type (
	text   string
	number int64
	flag   bool
)

func (t *text) UnmarshalJSON(data []byte) error {
	if data[0] == '{' || data[0] == '[' {
		return errors.New("a string")
	}
	if data[0] == '"' || string(data) == "null" {
		return json.Unmarshal(data, (*string)(t))
	}
	*t = text(data)
	return nil
}

func unquote(data []byte) string { return strings.TrimSpace(strings.Trim(string(data), `"`)) }

func (n *number) UnmarshalJSON(data []byte) error {
	if s := unquote(data); s == "null" || s == "" {
		return nil
	}
	value, err := strconv.ParseFloat(unquote(data), 64)
	if err != nil || value != math.Trunc(value) || value < 0 || value > 1<<53 {
		return errors.New("a whole number, zero or more")
	}
	*n = number(value)
	return nil
}

// millis reads the number as milliseconds, with a default for zero.
func (n number) millis(otherwise time.Duration) time.Duration {
	if n == 0 {
		return otherwise
	}
	return time.Duration(min(n, math.MaxInt64/number(time.Millisecond))) * time.Millisecond
}

// small is the number as a protobuf field takes it, with anything larger staying too large.
func (n number) small() uint32 { return uint32(min(n, math.MaxUint32)) }

func (f *flag) UnmarshalJSON(data []byte) error {
	if s := unquote(data); s == "null" || s == "" {
		return nil
	}
	value, err := strconv.ParseBool(unquote(data))
	if err != nil {
		return errors.New("true or false")
	}
	*f = flag(value)
	return nil
}

// schema is a flat JSON Schema, which is all that every client accepts.
type schema struct {
	Type       string              `json:"type"`
	Properties map[string]property `json:"properties"`
	Required   []string            `json:"required,omitempty"`
}

type property struct {
	Type        string `json:"type"`
	Description string `json:"description"`
	index       []int
}

// schemaOf describes a struct by its json, help and required tags.
func schemaOf[A any]() *schema {
	kinds := map[reflect.Kind]string{reflect.String: "string", reflect.Int64: "integer", reflect.Bool: "boolean"}
	s := &schema{Type: "object", Properties: map[string]property{}}
	for _, field := range reflect.VisibleFields(reflect.TypeFor[A]()) {
		name := field.Tag.Get("json")
		if name == "" {
			continue
		}
		s.Properties[name] = property{kinds[field.Type.Kind()], field.Tag.Get("help"), field.Index}
		if field.Tag.Get("required") != "" {
			s.Required = append(s.Required, name)
		}
	}
	return s
}

// decode refuses an argument that it does not know: ignoring a misspelt `cwd` would run the command elsewhere.
func decode[A any](s *schema, raw json.RawMessage) (*A, error) {
	var given map[string]json.RawMessage
	if len(bytes.TrimSpace(raw)) > 0 && json.Unmarshal(raw, &given) != nil {
		return nil, fault.New(fault.Invalid, "the arguments are not a JSON object")
	}
	args := new(A)
	for _, name := range slices.Sorted(maps.Keys(given)) {
		p, ok := s.Properties[name]
		if !ok {
			known := slices.Sorted(maps.Keys(s.Properties))
			return nil, fault.Unknown(fault.Invalid, "argument", name, known, "this tool takes: "+strings.Join(known, ", "))
		}
		field := reflect.ValueOf(args).Elem().FieldByIndex(p.index).Addr().Interface().(json.Unmarshaler)
		if err := field.UnmarshalJSON(given[name]); err != nil {
			return nil, fault.New(fault.Invalid, "%s cannot be %.64s", name, given[name]).Fix("give %v", err)
		}
	}
	for _, name := range s.Required {
		if value, ok := given[name]; !ok || string(value) == "null" {
			return nil, fault.New(fault.Invalid, "%s is required", name).Fix("%s", strings.TrimSuffix(s.Properties[name].Description, "."))
		}
	}
	return args, nil
}
