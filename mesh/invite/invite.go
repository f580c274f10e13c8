// Package invite writes and reads the text of an invite.
package invite

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"hash/crc32"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/meshd-project/meshd/mesh/api"
	"github.com/meshd-project/meshd/mesh/api/fault"
)

const (
	prefix = "meshd1_"
	// MaxLength bounds an invite's text.
	MaxLength = 16 << 10
)

// NewSecret returns the secret of a new invite.
func NewSecret() []byte {
	secret := make([]byte, 24)
	_, _ = rand.Read(secret)
	return secret
}

// Hash is all that the mesh stores of a secret.
func Hash(secret []byte) []byte {
	sum := sha256.Sum256(secret)
	return sum[:]
}

// Format returns the text of a token. It ends in a checksum, so that a bad
// paste is told apart from an invite that the mesh refuses.
func Format(token *api.InviteToken) (string, error) {
	data, err := proto.Marshal(token)
	if err != nil {
		return "", err
	}
	data = binary.BigEndian.AppendUint32(data, crc32.ChecksumIEEE(data))
	return prefix + base64.RawURLEncoding.EncodeToString(data), nil
}

// Parse reads an invite as it arrives through chat, mail or a file: wrapped
// over lines, in quotes, or behind a byte-order mark.
func Parse(text string) (*api.InviteToken, error) {
	if len(text) > MaxLength {
		return nil, fault.New(fault.InviteInvalid, "the invite is over the limit of %d KiB", MaxLength>>10).
			Fix("give only the line that `meshctl invite` printed")
	}
	text = strings.Trim(strings.Join(strings.Fields(text), ""), "\uFEFF\"'`“”‘’")
	encoded, ok := strings.CutPrefix(text, prefix)
	if !ok {
		return nil, fault.New(fault.InviteInvalid, "that is not an invite, which starts with %s", prefix).
			Fix("ask a member to run `meshctl invite`")
	}
	data, err := base64.RawURLEncoding.DecodeString(encoded)
	end := len(data) - crc32.Size
	token := &api.InviteToken{}
	if err != nil || end < 0 || crc32.ChecksumIEEE(data[:end]) != binary.BigEndian.Uint32(data[end:]) ||
		proto.Unmarshal(data[:end], token) != nil || len(token.GetHosts()) == 0 {
		return nil, fault.New(fault.InviteInvalid, "the invite is cut short or mistyped").Fix("copy the whole of it again")
	}
	return token, nil
}
