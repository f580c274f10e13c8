package fault

// Kind is a class of codes, which decides meshctl's exit code.
type Kind string

// The kinds.
const (
	KindUsage       Kind = "usage"
	KindNotFound    Kind = "not_found"
	KindConflict    Kind = "conflict"
	KindNotAllowed  Kind = "not_allowed"
	KindLimit       Kind = "limit"
	KindUnavailable Kind = "unavailable"
	KindRemote      Kind = "remote"
	KindInternal    Kind = "internal"
)

// Code names one cause of failure. Codes are stable: scripts match on them.
type Code string

// The codes.
const (
	Usage          Code = "USAGE"
	Invalid        Code = "INVALID_ARGUMENT"
	NoEnvSelected  Code = "NO_ENV_SELECTED"
	EnvNotFound    Code = "ENV_NOT_FOUND"
	NodeNotFound   Code = "NODE_NOT_FOUND"
	ImageNotFound  Code = "IMAGE_NOT_FOUND"
	FileNotFound   Code = "FILE_NOT_FOUND"
	TaskNotFound   Code = "TASK_NOT_FOUND"
	NotFound       Code = "NOT_FOUND"
	NameTaken      Code = "NAME_TAKEN"
	Ambiguous      Code = "AMBIGUOUS"
	Conflict       Code = "CONFLICT"
	NotAllowed     Code = "NOT_ALLOWED"
	NotMember      Code = "NOT_A_MEMBER"
	InviteInvalid  Code = "INVITE_INVALID"
	InviteUsed     Code = "INVITE_USED"
	InviteExpired  Code = "INVITE_EXPIRED"
	LeaseHeld      Code = "LEASE_HELD"
	LeaseNotHeld   Code = "LEASE_NOT_HELD"
	QuotaExceeded  Code = "QUOTA_EXCEEDED"
	TooLarge       Code = "TOO_LARGE"
	DiskFull       Code = "DISK_FULL"
	NodeNotRunning Code = "NODE_NOT_RUNNING"
	NodeOffline    Code = "NODE_OFFLINE"
	NotListening   Code = "NOT_LISTENING"
	Moved          Code = "MOVED"
	NeedsConsent   Code = "NEEDS_CONSENT"
	NoQuorum       Code = "NO_QUORUM"
	NotLeader      Code = "NOT_LEADER"
	Disconnected   Code = "DISCONNECTED"
	Timeout        Code = "TIMEOUT"
	Cancelled      Code = "CANCELLED"
	OutcomeUnknown Code = "OUTCOME_UNKNOWN"
	StartFailed    Code = "START_FAILED"
	Setup          Code = "SETUP"
	Corrupt        Code = "CORRUPT"
	IO             Code = "IO_ERROR"
	RemoteFailed   Code = "REMOTE_FAILED"
	Unsupported    Code = "UNSUPPORTED"
	Internal       Code = "INTERNAL"
)

// Meaning is what a code stands for.
type Meaning struct {
	Kind Kind
	// Retryable is true when the same call may succeed later with nothing changed by the caller.
	Retryable bool
	Text      string
}

// Meanings has an entry for every code.
var Meanings = map[Code]Meaning{
	Usage:          {KindUsage, false, "The command line is wrong."},
	Invalid:        {KindUsage, false, "An argument has a value that cannot be used."},
	NoEnvSelected:  {KindUsage, false, "The call names no workspace and none is selected."},
	EnvNotFound:    {KindNotFound, false, "No workspace that you may use has that name or id."},
	NodeNotFound:   {KindNotFound, false, "No node has that name, or no host can take the workspace."},
	ImageNotFound:  {KindNotFound, false, "The image is not on the host and could not be pulled."},
	FileNotFound:   {KindNotFound, false, "The file, directory or program does not exist."},
	TaskNotFound:   {KindNotFound, false, "The workspace has no such task or terminal, or no longer keeps it."},
	NotFound:       {KindNotFound, false, "There is no such member, team, profile, checkpoint, preview or secret."},
	NameTaken:      {KindConflict, false, "The name is in use."},
	Ambiguous:      {KindConflict, false, "More than one thing matches."},
	Conflict:       {KindConflict, false, "The call does not fit the present state."},
	NotAllowed:     {KindNotAllowed, false, "You may not do that."},
	NotMember:      {KindNotAllowed, false, "The node is not part of the mesh."},
	InviteInvalid:  {KindNotAllowed, false, "The invite is damaged, or the mesh never issued it."},
	InviteUsed:     {KindNotAllowed, false, "Another node has used the invite."},
	InviteExpired:  {KindNotAllowed, false, "The invite's time has run out."},
	LeaseHeld:      {KindNotAllowed, true, "Another member holds the workspace's lease."},
	LeaseNotHeld:   {KindNotAllowed, false, "You do not hold the workspace's lease, or no longer do."},
	QuotaExceeded:  {KindLimit, false, "You have as many of these as are allowed."},
	TooLarge:       {KindLimit, false, "An input is past a stated limit."},
	DiskFull:       {KindLimit, false, "The workspace's disk, or the machine's, is full."},
	NodeNotRunning: {KindUnavailable, true, "meshd is not running on this machine."},
	NodeOffline:    {KindUnavailable, true, "The node that has to serve the call cannot be reached. Nothing was sent."},
	NotListening:   {KindUnavailable, true, "Nothing in the workspace accepts connections at that address."},
	Moved:          {KindUnavailable, true, "The workspace has gone to another host. Nothing was done, and clients try again by themselves."},
	NeedsConsent:   {KindUsage, false, "The call would end processes or lose changes, and goes on only with --yes."},
	NoQuorum:       {KindUnavailable, true, "Too few voters are reachable to change the directory."},
	NotLeader:      {KindUnavailable, true, "The host does not lead. Nodes try another by themselves."},
	Disconnected:   {KindUnavailable, true, "The connection broke during the call."},
	Timeout:        {KindUnavailable, true, "The call did not finish in time."},
	Cancelled:      {KindUnavailable, false, "The caller gave up."},
	OutcomeUnknown: {KindUnavailable, false, "The call was cut off and may or may not have taken effect. It was not repeated."},
	StartFailed:    {KindInternal, false, "The workspace's container did not start."},
	Setup:          {KindInternal, false, "The machine lacks something that meshd needs."},
	Corrupt:        {KindInternal, true, "Transferred data did not match its hash. The destination was left as it was."},
	IO:             {KindInternal, false, "The operating system refused a file operation."},
	RemoteFailed:   {KindRemote, false, "The command or code ran and failed."},
	Unsupported:    {KindInternal, false, "The other side does not know the method: their versions differ."},
	Internal:       {KindInternal, false, "Something failed that should not. The node's log has more."},
}
