package app

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/urfave/cli/v2"
)

func TestTablesFitWithoutCuttingNamesOrURLs(t *testing.T) {
	rows := [][]string{{"NAME", "URL", "ABOUT"}, {"日本", "http://a.test/long", "a description that goes on and on"}, {"b", "", "\x1b[2J"}}
	assert.Equal(t, "NAME  URL                 ABOUT\n日本  http://a.test/long  a description that goes on and on\nb                         \\x1b[2J\n", fit(rows, 0))
	assert.Contains(t, fit(rows, 50), "\n日本  http://a.test/long  a description that goes…\n")
	assert.Equal(t, "NAME   日本\nURL    http://a.test/long\nABOUT  a description that goes on and on\n\nNAME   b\nABOUT  \\x1b[2J\n", fit(rows, 40))
}

func TestCompletion(t *testing.T) {
	root := &Command{
		Values: func(_, placeholder string) []string {
			return map[string][]string{"ENV": {"api", "web", "a\x1b"}}[placeholder]
		},
		Sub: []*Command{{Name: "secret", Hidden: true}, {Name: "env", Sub: []*Command{
			{Name: "stop", Args: "ENV", Flags: []cli.Flag{&cli.StringFlag{Name: "like", Aliases: []string{"l"}, Usage: "as `ENV`"}}},
			{Name: "list"},
		}}},
	}
	for typed, want := range map[string]string{
		"": "env", "env s": "stop", "env stop ": "api web", "env stop api ": "", "env stop api -l w": "web",
		"env stop --l": "--like", "-o json env stop a": "api", "env list -o ": "text json ndjson", "env stop -- ": "", "typo ": "",
	} {
		words := strings.Split(typed, " ")
		assert.Equal(t, want, strings.Join(complete(root, words[:len(words)-1], words[len(words)-1]), " "), typed)
	}
}

func TestAmbiguousAndEmptyArgumentsAreRefused(t *testing.T) {
	flags := []cli.Flag{Toggle("no-stdin", "", "n"), &cli.StringFlag{Name: "env", Aliases: []string{"e"}}, &cli.StringFlag{Name: "description"}}
	root := &Command{Name: "ctl", Sub: []*Command{
		{Name: "exec", Args: remoteCommand, Flags: flags}, {Name: "stop", Args: "[ENV]", Flags: flags}, {Name: "edit", Args: "PATH NEW-TEXT"},
	}}
	for typed, refusal := range map[string]string{
		"exec,make,-n,install": "quote the command", "exec,rsync,a,b,-n": "quote the command", "exec,git,checkout,--,f": "quote the command", "exec,df,-h": "no flag",
		"exec,-e,,true": "-e is empty", "stop,": "ENV is empty", "stop,--,": "ENV is empty", "edit,,new": "PATH is empty", "exec,": "COMMAND is empty",
		"exec,-n,ls,src": "", "exec,make -n,-e,api": "", "exec,--,grep,-n,,f": "", "edit,f,": "", "stop,--description=": "", "exec,-h": "",
	} {
		if err := parse(root, strings.Split(typed, ",")).err; refusal == "" {
			assert.NoError(t, err, typed)
		} else {
			assert.ErrorContains(t, err, refusal, typed)
		}
	}
}
