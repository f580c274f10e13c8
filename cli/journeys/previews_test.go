//go:build linux

package journeys

import (
	"bufio"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cookiejar"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"tailscale.com/tstest/integration/testcontrol"
)

type previewRow struct {
	Port          int
	URL, LocalURL string
}

func testdata(t testing.TB, name string) string {
	path, err := filepath.Abs(filepath.Join("testdata", name))
	require.NoError(t, err)
	return path
}

// runServer starts testdata/server.py, and gives it a preview. It returns the task too, whose output says what was served.
func (m *machine) runServer(env, address string, port int) (previewRow, string) {
	m.t.Helper()
	m.ctl("cp", testdata(m.t, "server.py"), env+":")
	task := m.ctl("exec", "-e", env, "--background", fmt.Sprint("python3 server.py ", address, " ", port))
	p := data[previewRow](m, "preview", "add", "-e", env, fmt.Sprint(port))
	newVisitor(m.t, dialLocalhost, nil).await(http.StatusOK, p.LocalURL+"page")
	return p, task
}

// request is what server.py has seen.
type request struct{ Host, Origin, Referer, XForwardedHost, Cookie, Path, Sha256 string }

func (v *visitor) seen(method, url string, headers ...string) (r request) {
	v.t.Helper()
	status, text := v.do(method, url, headers...)
	require.Equal(v.t, http.StatusOK, status, text)
	require.NoError(v.t, json.Unmarshal([]byte(text), &r))
	return r
}

// hotReload runs an unconfigured Vite app, and has an agent change it under a browser. It returns the URL that the agent was given.
func hotReload(m *machine, b *browser) string {
	m.ctl("cp", "-r", testdata(m.t, "vite"), "web:app")
	a := m.with("MESHCTL_ENV=web").agent()
	a.call("shell_exec", args{"command": "npx vite", "cwd": "app", "run_in_background": true})
	url := regexp.MustCompile(`^port 5173 exposed: (\S+)\nopens for: `).FindStringSubmatch(a.call("port_expose", args{"port": 5173}))[1]
	// The page that says that nothing listens reloads by itself.
	b.open(url)
	b.awaitText("first")
	b.eval("window.unreloaded = true")
	eventually(m.t, 30*time.Second, "the edit to show", func() bool {
		a.call("file_write", args{"path": "app/main.js", "content": `document.querySelector("#text").textContent = "second"; import.meta.hot.accept();`})
		time.Sleep(200 * time.Millisecond)
		return b.eval("document.body.innerText") == "second"
	})
	assert.Equal(m.t, "true", b.eval("window.unreloaded"))
	require.NoError(m.t, a.session.Close())
	return url
}

// crossSite has one workspace's page try another's preview with the viewer's identity.
func crossSite(m *machine, b *browser) {
	t := m.t
	m.ctl("env", "create", "evil", "--node=rack")
	evil, _ := m.runServer("evil", "127.0.0.1", 8000)
	victim, log := m.runServer("web", "127.0.0.1", 8000)
	sibling, _ := m.runServer("web", "127.0.0.1", 8001)
	b.open(victim.URL + "login")
	b.awaitText("session=of-web")
	b.open(evil.URL + "home")
	assert.NotContains(t, b.eval("document.body.innerText"), "of-web")
	b.open(evil.URL + "page")
	assert.Empty(t, b.eval("document.cookie"))
	b.eval(strings.ReplaceAll(`Promise.allSettled([
		fetch("URLstolen", {credentials: "include"}), fetch("URLstolen", {method: "POST", mode: "no-cors", referrerPolicy: "no-referrer"}),
		fetch("URLstolen", {mode: "no-cors", referrerPolicy: "no-referrer"}),
		new Promise(done => new WebSocket("URLstolen".replace("http", "ws")).onclose = done),
		...["img", "script"].map(tag => new Promise(done => document.body.append(
			Object.assign(document.createElement(tag), {referrerPolicy: "no-referrer", src: "URLstolen", onload: done, onerror: done})))),
	])`, "URL", victim.URL))
	if !strings.HasPrefix(victim.URL, "http://rack") {
		b.eval(`location = "` + victim.URL + `stolen"`)
		b.awaitText("Another site has sent you to this preview")
	}
	assert.NotContains(t, m.ctl("task", "output", "-e", "web", log), "stolen")

	b.open(sibling.URL + "page")
	assert.Equal(t, "http://localhost:8001", b.eval(`fetch("`+victim.URL+`", {method: "POST"}).then(r => r.json()).then(seen => seen.Origin)`), "one workspace's previews may call each other")
}

func TestPreviewsOnTCP(t *testing.T) {
	t.Parallel()
	rack := found(t, "rack", full(), "--storage=dir")
	rack.ctl("team", "create", "core")
	bob, carol := rack.addDevice("bobs", "--member bob --team core"), rack.addDevice("carols", "--member carol")
	id := data[envRow](bob, "env", "create", "web", "--team=core").Id
	b, v := newBrowser(t, nil), newVisitor(t, dialLocalhost, nil)
	url := hotReload(bob, b)
	crossSite(bob, b)

	t.Log("a member outside the team gets nothing, even with bob's name for it")
	carol.refused("ENV_NOT_FOUND", "preview", "list", "-e", id)
	b.open(regexp.MustCompile(`:\d+/$`).ReplaceAllString(url, ":"+carol.local("cat carols/preview-port")))
	b.awaitText("There is no preview at this address")
	assert.Equal(t, http.StatusNotFound, v.status(regexp.MustCompile(`\w{4}\.localhost`).ReplaceAllString(url, "0000.localhost")))
	assert.NotEqual(t, url, items[previewRow](rack, "preview", "list", "-e", "web")[0].URL, "each node has its own name")
	bob.refused("INVALID_ARGUMENT", "preview", "add", "-e", "web", "5173", "--to=tailnet")

	t.Log("the URL outlasts restarts, and what is open ends with the right to it")
	for _, m := range []*machine{rack, bob} {
		m.kill()
		m.start("up")
	}
	v.await(http.StatusOK, url)
	events, err := v.Get(strings.Replace(url, "5173.", "8000.", 1) + "events")
	require.NoError(t, err)
	defer events.Body.Close()
	rack.ctl("team", "remove", "core", "bob")
	began := time.Now()
	_, _ = io.Copy(io.Discard, events.Body)
	assert.Less(t, time.Since(began), 5*time.Second)
	assert.Equal(t, http.StatusNotFound, v.status(url))
}

func TestPreviewsOnATailnet(t *testing.T) {
	t.Parallel()
	for scheme, certificates := range map[string]bool{"https": true, "http": false} {
		t.Run(scheme, func(t *testing.T) {
			t.Parallel()
			ca, control := newAuthority(t), startTailnet(t, func(c *testcontrol.Server) { c.MagicDNSDomain = map[bool]string{true: "test.ts.net"}[certificates] })
			rack := onTailnet(t, "rack").with("SSL_CERT_FILE="+ca.file).start("up", "--name=rack", "--member=alice", full(), "--storage=dir", "--login-server", control.HTTPTestServer.URL)
			giveCertificate(rack, ca)
			if node := control.AllNodes()[0]; !certificates {
				node.Name = "rack.test.ts.net."
				control.UpdateNode(node)
			}
			rack.ctl("team", "create", "core")
			bob := rack.admit(onTailnet(t, "bobs"), "--member bob --team core")
			rack.admit(onTailnet(t, "carols"), "--member carol")
			bob.ctl("env", "create", "web", "--team=core")
			phone, carols := joinTailnet(t, control, "phone", "bobs"), joinTailnet(t, control, "tablet", "carols")
			eventually(t, 30*time.Second, "the host to have its name", func() bool {
				return strings.HasPrefix(data[previewRow](bob, "preview", "add", "5173").URL, scheme+"://rack.test.ts.net:")
			})
			newVisitor(t, phone.Dial, ca.trusting()).await(http.StatusBadGateway, items[previewRow](bob, "preview", "list")[0].URL)
			b := newBrowser(t, phone.Dial)
			url := hotReload(bob, b)
			crossSite(bob, b)

			t.Log("a member outside the team is refused, until the preview is opened to the tailnet")
			carol := newVisitor(t, carols.Dial, ca.trusting())
			carol.await(http.StatusForbidden, url)
			assert.Equal(t, url, data[previewRow](bob, "preview", "add", "-e", "web", "5173", "--to=tailnet").URL)
			assert.Equal(t, http.StatusOK, carol.status(url))
			rack.kill()
			rack.start("up")
			carol.await(http.StatusOK, url)
			// On a tailnet, a killed node's connections end only when its peers' keepalives fail.
			eventually(t, time.Minute, "bob to reconnect", func() bool { return bob.try("lease", "acquire", "web").code == 0 })
			if certificates {
				funnel(rack, bob, newVisitor(t, ingress(carols, "rack"), ca.trusting()))
			} else {
				assert.Contains(t, bob.refused("INVALID_ARGUMENT", "preview", "add", "-e", "web", "5173", "--to=public").Message, "issues no certificates")
			}
			bob.ctl("preview", "remove", "-e", "web", "5173")
			assert.NotEqual(t, http.StatusOK, carol.status(url))
		})
	}
}

func TestPreviewsCarryWhatServersSend(t *testing.T) {
	t.Parallel()
	m, env := workspace(t)
	v := newVisitor(t, dialLocalhost, nil)
	p, _ := m.runServer(env, "::1", 3000)
	origin := strings.TrimSuffix(p.URL, "/")

	got := v.seen(http.MethodPost, p.URL+"a%2Fb?x=1;y", "Origin: "+origin, "Referer: "+p.URL+"form", "X-Forwarded-Host: forged")
	got.Sha256 = ""
	assert.Equal(t, request{Host: "localhost:3000", XForwardedHost: "localhost:3000", Origin: "http://localhost:3000", Referer: "http://localhost:3000/form", Path: "/a%2Fb?x=1;y"}, got)
	assert.Equal(t, http.StatusForbidden, v.status(p.URL, "Origin: http://localhost:3000"), "a foreign page cannot pass for the rewritten one")
	assert.Equal(t, http.StatusOK, v.status(p.URL, "Sec-Fetch-Site: cross-site", "Sec-Fetch-Dest: document", "Sec-Fetch-User: ?1"), "a link that the viewer has clicked")
	assert.Equal(t, http.StatusForbidden, v.status(p.URL, "Sec-Fetch-Site: cross-site", "Sec-Fetch-Dest: iframe", "Sec-Fetch-User: ?1"))

	t.Log("a connection on which one request knew the name is no use to the next")
	name, port, _ := net.SplitHostPort(strings.TrimPrefix(origin, "http://"))
	for host, want := range map[string]int{"127.0.0.1": http.StatusOK, "127.0.0.1.localhost": http.StatusNotFound} {
		bare := "http://" + host + ":" + port + "/"
		assert.Equal(t, want, v.status(bare+strings.TrimSuffix(name, ".localhost")+"/", "Upgrade: other"), host)
		assert.Equal(t, http.StatusNotFound, v.status(bare), host)
	}

	v.Jar, _ = cookiejar.New(nil)
	home := v.seen(http.MethodGet, p.URL+"login")
	assert.Equal(t, []string{"/home?a=1;b", "session=of-" + env}, []string{home.Path, home.Cookie})

	const size = 300 << 20
	hash := sha256.New()
	upload, err := http.NewRequest(http.MethodPost, p.URL, io.TeeReader(randomBytes(size), hash))
	require.NoError(t, err)
	upload.ContentLength = size
	response, err := v.Do(upload)
	require.NoError(t, err)
	require.NoError(t, json.NewDecoder(response.Body).Decode(&got))
	require.NoError(t, response.Body.Close())
	assert.Equal(t, fmt.Sprintf("%x", hash.Sum(nil)), got.Sha256)

	events, err := v.Get(p.URL + "events")
	require.NoError(t, err)
	line, err := bufio.NewReader(events.Body).ReadString('\n')
	require.NoError(t, errors.Join(err, events.Body.Close()))
	assert.Equal(t, "data: tick\n", line)

	t.Log("a request wakes the workspace, on a new connection or an old one")
	for range 2 {
		m.ctl("env", "sleep")
		assert.Equal(t, http.StatusOK, v.status(p.URL))
	}
	m.ctl("preview", "add", "3000", "--preserve-host")
	assert.Equal(t, origin, "http://"+v.seen(http.MethodGet, p.URL).Host)

	status, text := v.do(http.MethodGet, data[previewRow](m, "preview", "add", "3001").URL)
	assert.Equal(t, http.StatusBadGateway, status)
	assert.Regexp(t, `(?s)Nothing listens on port 3001.*does on 3000\.`, text)
	a := m.agent()
	a.refused("INVALID_ARGUMENT", "port_expose", args{"port": 70000})
	a.refused("NOT_FOUND", "port_unexpose", args{"port": 1})
	a.refused("NOT_ALLOWED", "port_expose", args{"port": 3000, "domain": "app.example.com"})
}
