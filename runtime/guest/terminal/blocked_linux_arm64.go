package terminal

var olderWaitKinds = map[uint64]waitKind{}
