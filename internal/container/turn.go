package container

import "sync"

// turns keeps the changes to each container's files in order. Its zero value is ready to use.
type turns struct {
	// last has, by container ID, a channel that is closed when the latest change is over.
	last sync.Map
}

// turn waits until the changes before it are over, and runs change. It must be called, once.
type turn func(change func())

// next takes a place in line at once.
func (t *turns) next(ref Ref) turn {
	over := make(chan struct{})
	before, busy := t.last.Swap(ref.ID, over)
	return func(change func()) {
		defer close(over)
		defer t.last.CompareAndDelete(ref.ID, over)
		if busy {
			<-before.(chan struct{})
		}
		change()
	}
}
