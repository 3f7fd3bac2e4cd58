package main

import (
	"runtime/debug"
	"time"
)

// trimAfter is how long after a change the daemon counts as being at rest.
const trimAfter = 2 * time.Second

// newTrimmer returns a function to call after each change. Once the calls stop, the heap's spare pages go back to the
// kernel. By default Go keeps as many again as are in use, which is a waste on a node that rests for hours.
func newTrimmer() (busy func()) {
	debug.SetGCPercent(50)
	timer := time.AfterFunc(trimAfter, debug.FreeOSMemory)
	return func() { timer.Reset(trimAfter) }
}
