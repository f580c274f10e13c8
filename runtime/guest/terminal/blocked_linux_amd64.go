package terminal

import "golang.org/x/sys/unix"

var olderWaitKinds = map[uint64]waitKind{unix.SYS_SELECT: waitSelect, unix.SYS_POLL: waitPoll, unix.SYS_EPOLL_WAIT: waitEpoll}
