package previews

import (
	"net/http"
	"strings"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// source is who has made a browser send a request.
type source int

const (
	// theViewer is the person, one of the workspace's own pages, or a program that is no browser.
	theViewer source = iota
	// foreignScript is another site's page that takes the whole tab here, with no click.
	foreignScript
	foreignPage
)

// sourceOf goes by the headers as they came, which no page can forge. Another port on the same name is as foreign as another site.
func (v *visit) sourceOf(r *http.Request) source {
	origin, site := r.Header.Get("Origin"), r.Header.Get("Sec-Fetch-Site")
	referer, _ := splitOrigin(r.Header.Get("Referer"))
	switch {
	case site == "same-origin" || site == "none" || v.own[origin] != nil:
		return theViewer
	case origin != "":
		return foreignPage
	case v.own[referer] != nil:
		return theViewer
	case site != "" && (r.Method != http.MethodGet || r.Header.Get("Sec-Fetch-Dest") != "document"):
		return foreignPage
	case site != "" && r.Header.Get("Sec-Fetch-User") == "":
		return foreignScript
	case site != "":
		return theViewer
	}
	// Over plain HTTP a browser marks only its navigations, and those of frames too, which protect keeps blank.
	if r.Method == http.MethodGet && r.Header.Get("Upgrade-Insecure-Requests") != "" || referer == "" && (v.marked || !strings.HasPrefix(r.UserAgent(), "Mozilla/")) {
		return theViewer
	}
	return foreignPage
}

// guard answers a request that would use the viewer's identity for someone else, and reports whether it may go on.
func (v *visit) guard(w http.ResponseWriter, r *http.Request) bool {
	if v.public {
		return true
	}
	switch v.sourceOf(r) {
	case foreignScript:
		show(w, http.StatusForbidden, page{Title: "Another site has sent you to this preview", Link: v.origin(v.env, v.preview) + r.URL.RequestURI()})
	case foreignPage:
		explain(w, fault.New(fault.NotAllowed, "a page outside this workspace made the request").Fix("open the preview's URL yourself"))
	default:
		return true
	}
	return false
}

// protect keeps other sites from showing a response.
func (v *visit) protect(r *http.Request, header http.Header) {
	if v.public {
		return
	}
	header.Add("Content-Security-Policy", v.framing)
	if !v.marked {
		// The Referer is then the only sign that a request is the page's own.
		header.Del("Referrer-Policy")
	}
	// Ports on one name share a cache too, from which a page gets a response with no request for guard to see.
	if referer, _ := splitOrigin(r.Header.Get("Referer")); v.sharedJar && (v.own[referer] == nil || v.own[referer] == v.preview) {
		header.Set("Cross-Origin-Resource-Policy", "same-origin")
	}
}
