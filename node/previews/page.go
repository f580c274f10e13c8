package previews

import (
	"html/template"
	"net/http"
	"strings"

	"github.com/meshd-project/meshd/mesh/api/fault"
)

// page is an answer of the edge's own.
type page struct {
	Title, Text, Link string
	// Reload is for what may mend by itself.
	Reload bool
}

var pageTemplate = template.Must(template.New("").Parse(`<!doctype html>
<meta charset="utf-8"><meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
{{if .Reload}}<meta http-equiv="refresh" content="2">{{end}}<title>{{.Title}}</title>
<body style="font: 16px/1.5 system-ui; max-width: 38em; margin: 20vh auto; padding: 0 1em">
<h1 style="font-size: 1.3em">{{.Title}}</h1>
{{with .Text}}<p>{{.}}</p>{{end}}{{with .Link}}<p><a href="{{.}}">Open {{.}}</a></p>{{end}}
<p style="opacity: .6">meshd{{if .Reload}} tries again every two seconds{{end}}</p>
`))

func show(w http.ResponseWriter, status int, p page) {
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'")
	w.WriteHeader(status)
	_ = pageTemplate.Execute(w, p)
}

func explain(w http.ResponseWriter, err error) {
	f, status := fault.From(err), http.StatusBadGateway
	switch f.Meaning().Kind {
	case fault.KindNotFound:
		status = http.StatusNotFound
	case fault.KindNotAllowed:
		status = http.StatusForbidden
	default:
	}
	show(w, status, page{Title: sentence(f.Message), Text: sentence(f.Hint), Reload: status == http.StatusBadGateway})
}

func sentence(clause string) string {
	if clause == "" {
		return ""
	}
	return strings.ToUpper(clause[:1]) + clause[1:] + "."
}

// unavailable says why the server gave no response. The internet is told nothing of the workspace or its host.
func (v *visit) unavailable(err error) error {
	switch {
	case v.public:
		return fault.New(fault.NotListening, "this site is not answering")
	case fault.Is(err, fault.Internal):
		return fault.New(fault.NotListening, "the server on port %d gave no HTTP response", v.preview.GetPort()).Fix("%v", err)
	}
	return err
}
