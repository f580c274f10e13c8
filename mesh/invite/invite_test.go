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
