package container

import (
	"slices"
	"sync"
	"testing"
)

func TestChangesRunInTheOrderOfTheirTurnsAndOtherContainersDoNotWait(t *testing.T) {
	var line turns
	var order []int
	var changes []func() (bool, error)
	for i := range 5 {
		changes = append(changes, line.next(Ref{ID: "a"}, func(Ref) (bool, error) {
			order = append(order, i)
			return true, nil
		}))
	}
	_, err := line.next(Ref{ID: "b"}, func(Ref) (bool, error) { return true, nil })()
	must(t, err)
	var running sync.WaitGroup
	for _, change := range slices.Backward(changes) {
		running.Go(func() { _, _ = change() })
	}
	if running.Wait(); !slices.Equal(order, []int{0, 1, 2, 3, 4}) {
		t.Errorf("they ran in the order %v", order)
	}
	for id := range line.last.Range {
		t.Errorf("container %v is still remembered", id)
	}
}
