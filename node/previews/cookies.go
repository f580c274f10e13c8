package previews

import (
	"net/http"
	"slices"
	"strings"
)

// Cookies take no notice of ports. So where workspaces share a name, each
// cookie's own name ends in its workspace's id, and the rest are withheld. It
// goes last so that __Host- and __Secure- keep their meaning.

// takeCookies leaves in a request only the workspace's own cookies, under their own names.
func takeCookies(header http.Header, id string) {
	var own []string
	for _, line := range header.Values("Cookie") {
		for pair := range strings.SplitSeq(line, ";") {
			name, value, _ := strings.Cut(strings.TrimSpace(pair), "=")
			if name, ok := strings.CutSuffix(name, "~"+id); ok {
				own = append(own, name+"="+value)
			}
		}
	}
	if header.Del("Cookie"); len(own) > 0 {
		header.Set("Cookie", strings.Join(own, "; "))
	}
}

// giveCookies confines a response's cookies to the name that the viewer used, and on a shared one to the workspace.
func giveCookies(header http.Header, id string, shared bool) {
	lines := header.Values("Set-Cookie")
	header.Del("Set-Cookie")
	for _, line := range lines {
		parts := strings.Split(line, ";")
		is := func(wanted string) func(string) bool {
			return func(attribute string) bool {
				name, _, _ := strings.Cut(attribute, "=")
				return strings.EqualFold(strings.TrimSpace(name), wanted)
			}
		}
		attributes := slices.DeleteFunc(parts[1:], is("Domain"))
		name, value, _ := strings.Cut(parts[0], "=")
		add := func(name string) {
			header.Add("Set-Cookie", strings.Join(append([]string{name + "=" + value}, attributes...), ";"))
		}
		name = strings.TrimSpace(name)
		if shared {
			add(name + "~" + id)
		}
		// A script that looks for its cookie by name, as for a CSRF token, finds a copy that no server is sent.
		if !shared || name != "" && !strings.Contains(name, "~env_") && !slices.ContainsFunc(attributes, is("HttpOnly")) {
			add(name)
		}
	}
}
