package clients

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"

	"github.com/tailscale/hujson"
)

// jsonFormat allows comments and trailing commas.
type jsonFormat struct{}

const space = " \t\r\n"

// parseJSON adds a line end, without which a last comment does not parse.
func parseJSON(text string) (hujson.Value, error) { return hujson.Parse([]byte(text + "\n")) }

func isEmptyJSON(text string) bool {
	_, err := parseJSON(text + "\n{}")
	return err == nil
}

func (jsonFormat) decode(text string) (t tree, err error) {
	if isEmptyJSON(text) {
		return nil, nil
	}
	root, err := parseJSON(text)
	if err != nil {
		return nil, err
	}
	root.Standardize()
	decoder := json.NewDecoder(strings.NewReader(root.String()))
	decoder.UseNumber()
	err = decoder.Decode(&t)
	return t, err
}

// members returns those of an object, and the index of one of them or -1.
func members(object hujson.Value, key string) ([]hujson.ObjectMember, int) {
	o, ok := object.Value.(*hujson.Object)
	if !ok {
		return nil, -1
	}
	return o.Members, slices.IndexFunc(o.Members, func(m hujson.ObjectMember) bool { return m.Name.Value.(hujson.Literal).String() == key })
}

func (jsonFormat) set(text, eol, section string, f field) string {
	if isEmptyJSON(text) {
		text = endLine(text, eol) + "{" + eol + "}" + eol
	}
	at, _ := parseJSON(text)
	for path := []string{section, name, f.key}; len(path) > 0; path = path[1:] {
		all, i := members(at, path[0])
		if i >= 0 {
			at = all[i].Value
			continue
		}
		value := f.value
		for _, key := range slices.Backward(path[1:]) {
			value = "{" + encode(key) + ": " + value + "}"
		}
		member := encode(path[0]) + ": " + value
		if at.Value.Kind() != '{' {
			return text[:at.StartOffset] + "{" + member + "}" + text[at.EndOffset:]
		}
		return insert(text, eol, at, all, member)
	}
	return text[:at.StartOffset] + f.value + text[at.EndOffset:]
}

// insert adds a member at the start of an object, where no comma of the user's has to change.
func insert(text, eol string, object hujson.Value, others []hujson.ObjectMember, member string) string {
	at := object.StartOffset + 1
	inside := text[at : object.EndOffset-1]
	if len(others) > 0 {
		inside, member = text[at:others[0].Name.StartOffset], member+","
	}
	if i := strings.LastIndexByte(inside, '\n'); i >= 0 {
		indent := inside[i+1 : len(inside)-len(strings.TrimLeft(inside[i+1:], space))]
		if len(others) == 0 {
			indent += "  "
		}
		member = eol + cmp.Or(indent, "  ") + member
	}
	return text[:at] + member + text[at:]
}

func (jsonFormat) remove(text, section string) string {
	root, _ := parseJSON(text)
	sections, i := members(root, section)
	if i < 0 {
		return text
	}
	all, i := members(sections[i].Value, name)
	if i < 0 {
		return text
	}
	comma := func(v hujson.Value) int { return v.EndOffset + len(v.AfterExtra) }
	from, value := all[i].Name.StartOffset, all[i].Value
	// The line end after a comment is part of the comment.
	if !strings.Contains(string(all[i].Name.BeforeExtra), "//") {
		from = len(strings.TrimRight(text[:from], space))
	}
	switch {
	case text[comma(value)] == ',':
		return text[:from] + string(value.AfterExtra) + text[comma(value)+1:]
	case i > 0:
		return text[:comma(all[i-1].Value)] + text[comma(all[i-1].Value)+1:from] + text[value.EndOffset:]
	}
	return text[:from] + text[value.EndOffset:]
}
