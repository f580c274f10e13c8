//go:build linux

package journeys

import (
	"compress/gzip"
	"crypto/tls"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (m *machine) setSecret(value string, flags ...string) {
	m.t.Helper()
	o := m.pipe(strings.NewReader(value), append([]string{"secret", "set"}, flags...)...)
	require.Zero(m.t, o.code, o.stderr)
}

// assertAbsent searches all that a machine's node has written, and every command line.
func assertAbsent(m *machine, value string) {
	m.t.Helper()
	// Image layers were there before the secret, and are most of the bytes.
	search := m.command("grep", "-rlFsa", "--devices=skip", "--exclude-dir=containerd", "-f-", m.dir)
	commandLines, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	search.Args, search.Stdin = append(search.Args, commandLines...), strings.NewReader(value)
	assert.Empty(m.t, finish(search).stdout)
}

func TestSecretsReachTheirHostsAndNothingElse(t *testing.T) {
	t.Parallel()
	const alices, bobs, teams = "alice-token-8c1f0b", "bob-token-77aa01", "team-token-5d5d5d"
	n := newInternet(t)
	rack := n.rack().start("up", "--name=rack", "--member=root", full(), "--storage=dir")
	rack.ctl("team", "create", "core")
	alice, bob := rack.admit(n.add("alices"), "--member alice --team core"), rack.admit(n.add("bobs"), "--member bob --team core")

	var mu sync.Mutex
	var seen string
	api := http.NewServeMux()
	api.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		seen = strings.TrimSpace(r.Header.Get("Authorization") + " " + r.Header.Get("X-Api-Key") + " " + r.Header.Get("X-Note"))
		w.Header().Set("X-Echo", seen)
		w.Header().Set("Content-Encoding", "gzip")
		zipped := gzip.NewWriter(w)
		fmt.Fprint(zipped, "you sent ", seen)
		_ = zipped.Close()
	})
	rack.local("git init -q --bare repos/app")
	api.Handle("/app/", gitServer(t, filepath.Join(rack.home(), "repos"), func(r *http.Request) string {
		_, password, _ := r.BasicAuth()
		return map[string]string{alices: "alice"}[password]
	}))
	n.web(publicIP, api, "api.example.com", "other.example.com")
	n.records.Store("forged.example.com", otherPublicIP)
	serveHTTP(t, tls.NewListener(n.listen(n.router, otherPublicIP+":443"), newAuthority(t).issue("forged.example.com")), api)
	// sent returns what reached a server.
	sent := func(m *machine, env, command string) string {
		mu.Lock()
		seen = "nothing"
		mu.Unlock()
		o := m.try("exec", "-e", env, command)
		for _, value := range []string{alices, bobs, teams} {
			assert.NotContains(t, o.stdout+o.stderr, value)
		}
		mu.Lock()
		defer mu.Unlock()
		return seen
	}
	const bearer, placeholder = `curl -si --compressed -H "Authorization: Bearer $TOKEN" `, "meshd-secret-TOKEN-placeholder"

	t.Log("a secret that is set before the workspace exists follows it to its host")
	alice.setSecret("\uFEFF"+alices+"\r\n", "TOKEN", "--host=API.example.com,forged.example.com")
	alice.ctl("env", "create", "own")
	assert.Equal(t, placeholder, alice.sh("own", "echo $TOKEN"))
	assert.Equal(t, "Bearer "+alices, sent(alice, "own", bearer+"https://api.example.com"))
	assert.Equal(t, "Bearer "+alices, sent(alice, "own", bearer+"--http1.1 https://api.example.com"))
	assert.Equal(t, alices, sent(alice, "own", `node -e 'fetch("https://api.example.com", {headers: {"x-api-key": process.env.TOKEN}})'`))
	assert.Equal(t, alices, sent(alice, "own", `python3 -c 'import os, urllib.request as r; r.urlopen(r.Request("https://api.example.com", headers={"X-Api-Key": os.environ["TOKEN"]}))'`))
	assert.Equal(t, "you sent Bearer "+strings.Repeat("*", len(alices)), alice.sh("own", strings.Replace(bearer, "-si", "-s", 1)+"https://api.example.com"))
	alice.sh("own", `git clone -q https://x:$TOKEN@api.example.com/app && cd app && git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m first && git push -q origin HEAD`)

	t.Log("it goes nowhere else")
	assert.Equal(t, "Bearer "+placeholder, sent(alice, "own", bearer+"https://other.example.com"))
	assert.Equal(t, "Bearer "+placeholder, sent(alice, "own", bearer+"http://api.example.com"))
	assert.Equal(t, "Bearer "+placeholder, sent(alice, "own", bearer+"-H Host:api.example.com https://other.example.com"))
	assert.Equal(t, placeholder, sent(alice, "own", `curl -H "X-Note: $TOKEN" https://api.example.com`))
	assert.Equal(t, "nothing", sent(alice, "own", bearer+"-H Host:other.example.com https://api.example.com"))
	assert.Equal(t, "nothing", sent(alice, "own", bearer+"-k https://forged.example.com"))
	assert.Contains(t, alice.sh("own", "curl -sv https://other.example.com 2>&1 | grep -a issuer:"), "a test's authority", "TLS is not ended for other hosts")

	t.Log("in a team's workspace, a member's own serves only under their lease")
	alice.ctl("env", "create", "shared", "--team=core")
	assert.Empty(t, alice.sh("shared", "echo $TOKEN"))
	alice.setSecret(alices, "TOKEN", "--host=api.example.com", "-e", "shared")
	assert.Equal(t, "Bearer "+alices, sent(alice, "shared", bearer+"https://api.example.com"))
	assert.Contains(t, bob.sh("shared", "TOKEN="+placeholder+"; "+bearer+"https://api.example.com"), "is alice's, and serves only while they hold the lease")
	alice.setSecret(teams, "TOKEN", "--host=api.example.com", "--team=core")
	assert.Equal(t, "Bearer "+teams, sent(bob, "shared", bearer+"https://api.example.com"))
	bob.setSecret(bobs, "TOKEN", "--host=api.example.com", "--team=core", "--mine")
	assert.Equal(t, "Bearer "+bobs, sent(bob, "shared", bearer+"https://api.example.com"))
	assert.Equal(t, "Bearer "+alices, sent(alice, "shared", bearer+"https://api.example.com"))
	assert.Len(t, items[struct{ Name string }](bob, "secret", "list"), 3, "alice's personal one is not his to see")

	t.Log("the host keeps it through a restart with her laptop off, and has it in clear nowhere")
	alice.down()
	rack.kill()
	rack.start("up")
	bob.ctl("secret", "remove", "TOKEN", "--team=core", "--mine")
	eventually(t, 20*time.Second, "the team's secret", func() bool { return sent(bob, "shared", bearer+"https://api.example.com") == "Bearer "+teams })
	for _, m := range []*machine{rack, alice, bob} {
		assertAbsent(m, strings.Join([]string{alices, bobs, teams}, "\n"))
	}
	rack.ctl("team", "remove", "core", "alice")
	assert.Empty(t, items[struct{ Name string }](bob, "secret", "list"), "her secrets leave with her")
	assert.Contains(t, bob.pipe(strings.NewReader("two\nlines"), "secret", "set", "KEY", "--host=a.test").stderr, "line break")
	assert.NotContains(t, bob.pipe(strings.NewReader("x"), "secret", "set", "KEY=hunter2", "--host=a.test").stderr, "hunter2")
}

func TestTheLargestSecretReachesEveryHost(t *testing.T) {
	t.Parallel()
	m := found(t, "rack", "--storage=dir")
	for _, name := range []string{"one", "two", "three"} {
		m.addDevice(name, "")
	}
	m.admit(newMachine(t, "last"), "--host", "--storage=dir")
	m.setSecret(strings.Repeat("x", 16<<10), "LARGE", "--host=example.com")
	eventually(t, 20*time.Second, "the last host", func() bool { return len(items[struct{ Waiting []string }](m, "secret", "list")[0].Waiting) == 0 })
}
