package clients

import (
	"regexp"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"go.yaml.in/yaml/v3"
)

// TOML's and YAML's libraries rewrite a whole file, so these two formats are edited by the line.
type (
	tomlFormat struct{}
	yamlFormat struct{}
)

func endLine(text, eol string) string {
	if text == "" || strings.HasSuffix(text, "\n") {
		return text
	}
	return text + eol
}

// block is the lines from one up to another.
type block struct{ from, to int }

type lines []string

func split(text string) lines { return slices.Collect(strings.Lines(text)) }

func isBlank(line string) bool {
	line = strings.TrimSpace(line)
	return line == "" || line[0] == '#'
}

// find returns the block that starts at the first line to match a pattern, and goes on for as long as
// its lines continue it. Comments at its end belong to what follows.
func (l lines) find(within block, pattern string, continues func(first, line string) bool) (block, bool) {
	i := slices.IndexFunc(l[within.from:within.to], regexp.MustCompile(pattern).MatchString)
	if i < 0 {
		return block{}, false
	}
	b := block{within.from + i, within.from + i + 1}
	for i := b.to; i < within.to && (isBlank(l[i]) || continues(l[b.from], l[i])); i++ {
		if !isBlank(l[i]) {
			b.to = i + 1
		}
	}
	return b, true
}

func (l lines) replace(b block, text, eol string) string {
	return endLine(strings.Join(l[:b.from], ""), eol) + text + strings.Join(l[b.to:], "")
}

func (tomlFormat) decode(text string) (t tree, err error) {
	err = toml.Unmarshal([]byte(text), &t)
	return t, err
}

func keyPattern(key string) string { return `\s*["']?` + key + `["']?\s*` }

func (tomlFormat) table(l lines, section, then string) (block, bool) {
	return l.find(block{0, len(l)}, `^\s*\[`+keyPattern(section)+`\.`+keyPattern(name)+then, func(_, line string) bool { return strings.TrimSpace(line)[0] != '[' })
}

func (t tomlFormat) set(text, eol, section string, f field) string {
	l, line := split(text), f.key+" = "+f.value+eol
	table, found := t.table(l, section, `\]`)
	if !found {
		return endLine(text, eol) + "[" + section + "." + name + "]" + eol + line
	}
	old, found := l.find(table, `^`+keyPattern(f.key)+`=`, func(_, line string) bool { return !regexp.MustCompile(`^[\s\w."'-]+=\s`).MatchString(line) })
	if !found {
		old = block{table.to, table.to}
	}
	return l.replace(old, line, eol)
}

func (t tomlFormat) remove(text, section string) string {
	l := split(text)
	if table, found := t.table(l, section, `[.\]]`); found {
		return t.remove(l.replace(table, "", ""), section)
	}
	return text
}

func (yamlFormat) decode(text string) (t tree, err error) {
	err = yaml.Unmarshal([]byte(text), &t)
	return t, err
}

func indentOf(line string) string { return line[:len(line)-len(strings.TrimLeft(line, " "))] }

// walk follows keys as far as they exist. It returns the last one's block, the indent inside it, and the keys that are left.
func (yamlFormat) walk(l lines, path ...string) (at block, indent string, missing []string) {
	inside := block{0, len(l)}
	for at = inside; len(path) > 0; path = path[1:] {
		next, found := l.find(inside, `^`+indent+`["']?`+path[0]+`["']?\s*:`, func(first, line string) bool {
			return len(indentOf(line)) > len(indentOf(first)) || strings.HasPrefix(line, indentOf(first)+"- ")
		})
		if !found {
			break
		}
		at, inside, indent = next, block{next.from + 1, next.to}, indent+"  "
		if i := slices.IndexFunc(l[inside.from:inside.to], func(line string) bool { return !isBlank(line) }); i >= 0 {
			indent = indentOf(l[inside.from+i])
		}
	}
	return at, indent, path
}

func (y yamlFormat) set(text, eol, section string, f field) string {
	l := split(text)
	at, indent, missing := y.walk(l, section, name, f.key)
	if len(missing) == 0 {
		return l.replace(at, indentOf(l[at.from])+f.key+": "+f.value+eol, eol)
	}
	if indent != "" {
		l[at.from] = strings.Replace(l[at.from], ": {}", ":", 1)
	}
	var added strings.Builder
	for _, key := range missing[:len(missing)-1] {
		added.WriteString(indent + key + ":" + eol)
		indent += "  "
	}
	return l.replace(block{at.to, at.to}, added.String()+indent+f.key+": "+f.value+eol, eol)
}

func (y yamlFormat) remove(text, section string) string {
	l := split(text)
	entry, _, missing := y.walk(l, section, name)
	if len(missing) > 0 {
		return text
	}
	// A section with nothing in it would be null, and not empty.
	if whole, _, _ := y.walk(l, section); whole == (block{entry.from - 1, entry.to}) {
		entry = whole
	}
	return l.replace(entry, "", "")
}
