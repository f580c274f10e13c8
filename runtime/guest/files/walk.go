//go:build linux

package files

import (
	"context"
	"io/fs"
	"iter"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/go-git/go-git/v5/plumbing/format/gitignore"

	"github.com/meshd-project/meshd/mesh/api/filetree"
)

// walker visits a tree in sorted order. Unless told otherwise it passes over
// .git and whatever a .gitignore excludes, in the tree or above it in its repository.
type walker struct {
	ctx            context.Context
	root           string
	includeIgnored bool
	// descend is asked about each directory, by its path from the root.
	descend func(rel string) bool
}

// entries yields each path from the root. It follows no symlink.
func (w walker) entries() iter.Seq2[string, fs.DirEntry] {
	return func(yield func(string, fs.DirEntry) bool) { w.visit("", w.inherited(), yield) }
}

// inherited returns the rules from above the root, or none if they exclude the
// root itself: whoever names an ignored directory means to look into it.
func (w walker) inherited() []gitignore.Pattern {
	var rules []gitignore.Pattern
	for dir := w.root; !w.includeIgnored; dir = filepath.Dir(dir) {
		if dir != w.root {
			rules = slices.Concat(readRules(dir, ".gitignore"), rules)
		}
		if _, err := os.Lstat(filepath.Join(dir, ".git")); err == nil {
			rules = slices.Concat(readRules(dir, ".git/info/exclude"), rules)
			if gitignore.NewMatcher(rules).Match(components(w.root), true) {
				return nil
			}
			return rules
		}
		if dir == "/" {
			break
		}
	}
	return nil
}

func components(abs string) []string {
	return strings.FieldsFunc(abs, func(r rune) bool { return r == '/' })
}

func readRules(dir, file string) []gitignore.Pattern {
	if info, err := os.Stat(filepath.Join(dir, file)); err != nil || !info.Mode().IsRegular() || info.Size() > maxEdit {
		return nil
	}
	data, _ := os.ReadFile(filepath.Join(dir, file))
	return filetree.IgnoreRules(data, components(dir))
}

func (w walker) visit(rel string, rules []gitignore.Pattern, yield func(string, fs.DirEntry) bool) bool {
	dir := filepath.Join(w.root, rel)
	// A directory that has gone, or cannot be read, is empty.
	entries, _ := os.ReadDir(dir)
	if !w.includeIgnored && slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == ".gitignore" }) {
		rules = slices.Concat(rules, readRules(dir, ".gitignore"))
	}
	matcher, parts := gitignore.NewMatcher(rules), append(components(dir), "")
	for _, e := range entries {
		parts[len(parts)-1] = e.Name()
		if !w.includeIgnored && (e.Name() == ".git" || matcher.Match(parts, e.IsDir())) {
			continue
		}
		child := path.Join(rel, e.Name())
		if w.ctx.Err() != nil || !yield(child, e) {
			return false
		}
		kernels := dir == "/" && slices.Contains([]string{"proc", "sys", "dev", ".meshd"}, e.Name())
		if e.IsDir() && !kernels && w.descend(child) && !w.visit(child, rules, yield) {
			return false
		}
	}
	return true
}
