package container

import "sync"

// turns keeps the changes to each container's files in order. Its zero value is ready to use.
type turns struct {
	// last has, by container ID, a channel that is closed when the latest change is over.
	last sync.Map
}

// next takes a place in line at once. The function that it returns, which must be called, waits for that turn and runs change.
func (t *turns) next(ref Ref, change func(Ref) (bool, error)) func() (bool, error) {
	over := make(chan struct{})
	before, busy := t.last.Swap(ref.ID, over)
	return func() (bool, error) {
		defer close(over)
		defer t.last.CompareAndDelete(ref.ID, over)
		if busy {
			<-before.(chan struct{})
		}
		return change(ref)
	}
}
