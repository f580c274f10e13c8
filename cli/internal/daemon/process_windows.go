package daemon

import (
	"os"
	"runtime/debug"
	"syscall"

	"golang.org/x/sys/windows"
)

func detached() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{CreationFlags: windows.DETACHED_PROCESS | windows.CREATE_NEW_PROCESS_GROUP}
}

func prepareProcess() {}

func redirectStderr(f *os.File) error { return debug.SetCrashOutput(f, debug.CrashOptions{}) }
