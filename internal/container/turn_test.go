package container

import (
	"slices"
	"sync"
	"testing"
)

func TestChangesRunInTheOrderOfTheirTurnsAndOtherContainersDoNotWait(t *testing.T) {
	var line turns
	var order []int
	var places []turn
	for range 5 {
		places = append(places, line.next(Ref{ID: "a"}))
	}
	line.next(Ref{ID: "b"})(func() {})
	var running sync.WaitGroup
	for i, inTurn := range slices.Backward(places) {
		running.Go(func() { inTurn(func() { order = append(order, i) }) })
	}
	if running.Wait(); !slices.Equal(order, []int{0, 1, 2, 3, 4}) {
		t.Errorf("they ran in the order %v", order)
	}
	for id := range line.last.Range {
		t.Errorf("container %v is still remembered", id)
	}
}
