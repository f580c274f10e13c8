package filetree

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/go-git/go-git/v5/plumbing/format/config"
	"github.com/go-git/go-git/v5/plumbing/format/gitignore"
	"github.com/go-git/go-git/v5/plumbing/format/index"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

// maxKey is the size up to which a file is looked into for a private key.
const maxKey = 32 << 10

// IgnoreRules reads a .gitignore of the directory with some components.
func IgnoreRules(data []byte, dir []string) (rules []gitignore.Pattern) {
	for line := range strings.Lines(strings.TrimPrefix(string(data), "\uFEFF")) {
		if line = strings.TrimRight(line, "\r\n"); strings.TrimSpace(line) != "" && line[0] != '#' {
			rules = append(rules, gitignore.ParsePattern(line, dir))
		}
	}
	return rules
}

// Project is a directory that is to be copied with its repository, and without what git ignores or what holds credentials.
// It runs no git, since a repository's settings can name programs.
type Project struct {
	Root *os.Root
	// Ignore is the user's own list for all repositories.
	Ignore []byte
	// Readable, if set, says whether the user for whom it is copied could read a file.
	Readable func(fs.FileInfo) bool

	skipped *api.Skipped
	rules   []gitignore.Pattern
	// tracked has the paths in the repositories' indexes, and their parents.
	tracked map[string]bool
	// within are the ignored directories that are entered for the tracked files in them.
	within map[string]bool
}

// Send is the package's Send for the project, and says what it has left out.
func (p Project) Send(from *api.Position, emit func(*api.Batch) error) (*api.Skipped, error) {
	p.skipped, p.rules, p.tracked, p.within = &api.Skipped{}, IgnoreRules(p.Ignore, nil), map[string]bool{}, map[string]bool{}
	if err := p.enter("."); err != nil {
		return nil, err
	}
	return p.skipped, SendSome(p.Root, ".", p.choose, from, emit)
}

// enter reads a directory's rules and, if it is a repository, its index.
func (p *Project) enter(dir string) error {
	parts, gitDir := strings.FieldsFunc(strings.TrimPrefix(dir+"/", "./"), func(r rune) bool { return r == '/' }), path.Join(dir, ".git")
	if pointer, err := p.read(gitDir); err == nil {
		target := strings.TrimSpace(strings.TrimPrefix(string(pointer), "gitdir:"))
		if gitDir = path.Join(dir, target); dir == "." && (path.IsAbs(target) || !fs.ValidPath(gitDir)) {
			return fault.New(fault.Invalid, "%s is a linked worktree or a submodule, whose repository is elsewhere", p.Root.Name()).Fix("give the main checkout, or push the branch and use --repo")
		}
	}
	if _, err := p.Root.Stat(path.Join(gitDir, "objects/info/alternates")); err == nil {
		return fault.New(fault.Invalid, "the repository borrows objects from another").Fix("run `git repack -a` and delete .git/objects/info/alternates, or use --repo")
	}
	for _, file := range []string{path.Join(gitDir, "info/exclude"), path.Join(dir, ".gitignore")} {
		data, _ := p.read(file)
		p.rules = append(p.rules, IgnoreRules(data, parts)...)
	}
	data, missing := p.read(path.Join(gitDir, "index"))
	var entries index.Index
	// What follows the entries may be of a kind that the library does not know.
	if err := index.NewDecoder(bufio.NewReader(bytes.NewReader(data))).Decode(&entries); missing == nil && err != nil && len(entries.Entries) == 0 {
		return fault.New(fault.Invalid, "cannot read %s/index: %v", gitDir, err).Fix("run `git update-index --no-split-index`")
	}
	for _, e := range entries.Entries {
		for name := path.Join(dir, e.Name); fs.ValidPath(name) && !p.tracked[name]; name = path.Dir(name) {
			p.tracked[name] = true
		}
	}
	return nil
}

func (p *Project) read(name string) ([]byte, error) {
	if info, err := p.Root.Stat(name); err != nil || !info.Mode().IsRegular() {
		return nil, fs.ErrNotExist
	}
	return p.Root.ReadFile(name)
}

func (p *Project) choose(_ *os.Root, rel string, info fs.FileInfo) (send bool, content []byte, err error) {
	parts := strings.Split(rel, "/")
	if p.Readable != nil && !p.Readable(info) {
		p.skipped.Credentials = append(p.skipped.Credentials, printable(rel))
		return false, nil, nil
	}
	if slices.Contains(parts, ".git") {
		if _, isRepository := p.Root.Stat(path.Join(path.Dir(rel), "objects")); info.Name() == "config" && isRepository == nil && info.Mode().IsRegular() {
			content, err = p.cleanConfig(rel)
		}
		// Other worktrees stay behind, and a lock would be one that nothing releases.
		return !strings.HasSuffix(rel, ".git/worktrees") && !strings.HasSuffix(rel, ".lock"), content, err
	}
	ignored := p.within[path.Dir(rel)] || gitignore.NewMatcher(p.rules).Match(parts, info.IsDir())
	switch {
	case p.isCredential(rel, info):
		if p.skipped.Credentials = append(p.skipped.Credentials, printable(rel)); p.tracked[rel] {
			p.skipped.Tracked = append(p.skipped.Tracked, printable(rel))
		}
		return false, nil, nil
	case ignored && !p.tracked[rel]:
		p.skipped.Ignored = append(p.skipped.Ignored, printable(rel))
		return false, nil, nil
	case info.IsDir():
		p.within[rel] = ignored
		return true, nil, p.enter(rel)
	}
	return true, nil, nil
}

func printable(name string) string { return strings.ToValidUTF8(name, "\uFFFD") }

func (p *Project) isCredential(rel string, info fs.FileInfo) bool {
	name := strings.ToLower(info.Name())
	switch suffix := path.Ext(name); {
	case slices.Contains([]string{".ssh", ".aws", ".gnupg", ".kube", ".npmrc", ".pypirc", ".netrc", "_netrc", ".git-credentials", ".pgpass"}, name):
		return true
	case !info.Mode().IsRegular():
		return false
	case name == ".env" || name == ".envrc" || strings.HasPrefix(name, ".env.") || suffix == ".env":
		return !slices.ContainsFunc([]string{"example", "sample", "template", "dist", "defaults"}, func(word string) bool { return strings.Contains(name, word) })
	case slices.Contains([]string{".p12", ".pfx", ".ppk", ".jks"}, suffix):
		return true
	case info.Size() > maxKey || !slices.Contains([]string{"", ".pem", ".key", ".p8", ".asc", ".json"}, suffix) && !strings.HasPrefix(name, "id_"):
		return false
	}
	data, _ := p.read(rel)
	return bytes.Contains(data, []byte("-----BEGIN")) && bytes.Contains(data, []byte(" PRIVATE KEY"))
}

// cleanConfig takes from a repository's settings its logins, and whom it commits as.
func (p *Project) cleanConfig(rel string) ([]byte, error) {
	data, err := p.read(rel)
	settings := config.New()
	if err := errors.Join(err, config.NewDecoder(bytes.NewReader(bytes.TrimPrefix(data, []byte("\uFEFF")))).Decode(settings)); err != nil {
		return nil, fault.New(fault.Invalid, "cannot read %s: %v", rel, err).Fix("correct it, or use --repo")
	}
	for _, name := range []string{"user", "author", "committer", "credential", "http", "url", "include", "includeIf", "gpg"} {
		settings.RemoveSection(name)
	}
	settings.Section("commit").RemoveOption("gpgsign")
	for _, section := range settings.Sections {
		for _, sub := range section.Subsections {
			for _, option := range sub.Options {
				if u, err := url.Parse(option.Value); err == nil && u.User != nil && strings.HasPrefix(u.Scheme, "http") {
					u.User = nil
					option.Value = u.String()
					p.skipped.Credentials = append(p.skipped.Credentials, "the login in "+rel)
				}
			}
		}
	}
	cleaned := bytes.NewBuffer([]byte{})
	err = config.NewEncoder(cleaned).Encode(settings)
	return cleaned.Bytes(), err
}

// UserIgnore reads the list of what git ignores in all of a user's repositories, from where it usually is.
func UserIgnore(home string) (rules []byte) {
	for _, name := range []string{".config/git/ignore", ".gitignore_global"} {
		if f, err := os.OpenInRoot(home, name); err == nil {
			data, _ := io.ReadAll(io.LimitReader(f, 1<<20))
			rules, _ = append(append(rules, data...), '\n'), f.Close()
		}
	}
	return rules
}
