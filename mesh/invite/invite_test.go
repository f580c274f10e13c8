package invite_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
	"github.com/meshd-project/meshd/mesh/invite"
)

func TestAnInviteSurvivesPastingButNotDamage(t *testing.T) {
	token := &api.InviteToken{Secret: []byte("0123456789abcdef"), Hosts: []*api.Node{{Id: "id", Addrs: []string{"rack:7420"}}}}
	text, err := invite.Format(token)
	require.NoError(t, err)
	for _, pasted := range []string{text, "\uFEFF" + text + "\r\n", ` "` + text + `" `, "`" + text + "`", text[:20] + "\r\n  " + text[20:], text + "\u00a0"} {
		parsed, err := invite.Parse(pasted)
		require.NoError(t, err, "%q", pasted)
		assert.True(t, proto.Equal(token, parsed))
	}
	for i := range len(text) - 1 {
		for _, damaged := range []string{text[:i], text[:i] + text[i+1:]} {
			_, err := invite.Parse(damaged)
			assert.True(t, fault.Is(err, fault.InviteInvalid), "%q", damaged)
		}
	}
	_, err = invite.Parse(strings.Repeat("x", invite.MaxLength+1))
	assert.ErrorContains(t, err, "16 KiB")
}

func FuzzParse(f *testing.F) {
	text, err := invite.Format(&api.InviteToken{Secret: invite.NewSecret(), Hosts: []*api.Node{{Id: "id", Addrs: []string{"rack:7420"}}}})
	require.NoError(f, err)
	for _, seed := range []string{text, "“" + text + "”\r\n", "meshd1_", "meshd1_AAAAAA"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		token, err := invite.Parse(text)
		if err != nil {
			require.True(t, fault.Is(err, fault.InviteInvalid), err)
			return
		}
		text, err = invite.Format(token)
		require.NoError(t, err)
		again, err := invite.Parse(text)
		require.NoError(t, err)
		assert.True(t, proto.Equal(token, again) && len(token.GetHosts()) > 0)
	})
}
