package api

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// The prefixes of the ids of runs and conversations.
const (
	RunPrefix          = "run"
	ConversationPrefix = "talk"
)

const envPrefix = "env_"

// NewIDIn returns an id that says which workspace it is of, so that it alone leads there.
func NewIDIn(prefix, env string) string {
	return prefix + "_" + strings.TrimPrefix(env, envPrefix) + NewID("")[:9]
}

// EnvOf is the id of that workspace. For text that is no such id, it is that of none.
func EnvOf(id string) string {
	_, rest, _ := strings.Cut(id, "_")
	env, _, _ := strings.Cut(rest, "_")
	return envPrefix + env
}

// Ended reports whether the run is over, one way or another.
func (r *Run) Ended() bool { return r.GetState() > Run_STATE_WAITING }

// Word is the state as users read it.
func (s Run_State) Word() string { return word(s.String(), "STATE_") }

// Word is the kind of event as users read it.
func (k RunEvent_Kind) Word() string { return word(k.String(), "KIND_") }

// Word is the mode as users read it.
func (a Approval) Word() string { return strings.ReplaceAll(word(a.String(), "APPROVAL_"), "_", "-") }

// Add counts more use in.
func (u *Usage) Add(more *Usage) *Usage {
	return &Usage{InputTokens: u.GetInputTokens() + more.GetInputTokens(), OutputTokens: u.GetOutputTokens() + more.GetOutputTokens(), Cost: u.GetCost() + more.GetCost()}
}

// Words is the use as users read it.
func (u *Usage) Words() string {
	text := fmt.Sprintf("%d tokens in, %d out", u.GetInputTokens(), u.GetOutputTokens())
	if u.GetCost() > 0 {
		text += fmt.Sprintf(", $%.4f", u.GetCost())
	}
	return text
}

// KeepNewest puts the newest run first, and keeps up to limit of them: 50 if that is zero.
func (l *RunList) KeepNewest(limit uint32) {
	const usual, most = 50, 10000
	slices.SortStableFunc(l.Items, func(a, b *Run) int { return b.GetCreatedAt().AsTime().Compare(a.GetCreatedAt().AsTime()) })
	l.Items = l.Items[:min(len(l.Items), int(min(cmp.Or(limit, usual), most)))]
}
