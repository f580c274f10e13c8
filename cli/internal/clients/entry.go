package clients

import (
	"encoding/json"
	"errors"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// name is the entry's.
const name = "meshd"

// tree is a settings file, whose shape is another program's business.
type tree = map[string]any

// format edits the text of one kind of file. Lines that it adds end in eol.
type format interface {
	decode(text string) (tree, error)
	// set gives one of the entry's keys a value, adding the entry and its section if need be.
	set(text, eol, section string, f field) string
	remove(text, section string) string
}

func (c Client) format() format {
	switch filepath.Ext(c.Path) {
	case ".toml":
		return tomlFormat{}
	case ".yaml":
		return yamlFormat{}
	}
	return jsonFormat{}
}

// document is a file with the entry taken apart from the rest.
type document struct{ entry, rest tree }

const byteOrderMark = "\ufeff"

func (c Client) parse(text string) (d document, err error) {
	if !utf8.ValidString(text) {
		err = errors.New("it is not saved as UTF-8")
	} else {
		d.rest, err = c.format().decode(strings.TrimPrefix(text, byteOrderMark))
	}
	servers, isTree := d.rest[c.section].(tree)
	if err == nil && !isTree && d.rest[c.section] != nil {
		err = errors.New(c.section + " does not hold servers by name")
	}
	if err != nil {
		return d, fault.New(fault.Invalid, "cannot read %s: %v", c.Path, err).Fix("correct it, and run this again")
	}
	d.entry, _ = servers[name].(tree)
	if delete(servers, name); len(servers) == 0 {
		delete(d.rest, c.section)
	}
	if len(d.rest) == 0 {
		d.rest = nil
	}
	return d, nil
}

func (c Client) argv(d document) (argv []string) {
	words, _ := d.entry[c.program].([]any)
	if program, ok := d.entry[c.program].(string); ok {
		args, _ := d.entry["args"].([]any)
		words = append([]any{program}, args...)
	}
	for _, word := range words {
		text, _ := word.(string)
		argv = append(argv, text)
	}
	return argv
}

// Command returns what the entry in a file's text runs, or nil if there is none.
func (c Client) Command(text string) ([]string, error) {
	d, err := c.parse(text)
	return c.argv(d), err
}

func encode[T string | []string](value T) string {
	data, _ := json.Marshal(value)
	return string(data)
}

// With returns a file's text with an entry that runs argv. Arguments that the user has added to those stay.
func (c Client) With(text string, argv []string) (string, error) {
	before, err := c.parse(text)
	if err != nil {
		return "", err
	}
	old := c.argv(before)
	if len(old) >= len(argv) && slices.Equal(old[1:len(argv)], argv[1:]) {
		argv = append(argv[:1:1], old[1:]...)
	}
	fields := slices.DeleteFunc(slices.Clone(c.defaults), func(f field) bool { return before.entry[f.key] != nil })
	switch {
	case slices.Equal(old, argv):
	case c.oneList:
		fields = append(fields, field{c.program, encode(argv)})
	case len(old) > 0 && slices.Equal(old[1:], argv[1:]):
		fields = append(fields, field{c.program, encode(argv[0])})
	default:
		fields = append(fields, field{c.program, encode(argv[0])}, field{"args", encode(argv[1:])})
	}
	eol := "\n"
	if strings.Contains(text, "\r\n") {
		eol = "\r\n"
	}
	return c.edit(text, before, argv, func(body string) string {
		for _, f := range fields {
			body = c.format().set(body, eol, c.section, f)
		}
		return body
	})
}

// Without returns a file's text with no entry.
func (c Client) Without(text string) (string, error) {
	before, err := c.parse(text)
	if err != nil || before.entry == nil {
		return text, err
	}
	return c.edit(text, before, nil, func(body string) string { return c.format().remove(body, c.section) })
}

// edit reads its own result back, so that a layout which a format does not foresee is refused and not damaged.
func (c Client) edit(text string, before document, argv []string, change func(string) string) (string, error) {
	body := strings.TrimPrefix(text, byteOrderMark)
	edited := text[:len(text)-len(body)] + change(body)
	if after, err := c.parse(edited); err != nil || !reflect.DeepEqual(before.rest, after.rest) || !slices.Equal(c.argv(after), argv) {
		return "", fault.New(fault.Invalid, "%s has %s in a layout that cannot be changed safely", c.Path, c.section).Fix("change the entry %s there by hand", name)
	}
	return edited, nil
}
