package progress

import (
	"context"
	"strconv"
	"sync"
	"testing"
)

func TestListenerThatDoesNotReadGetsTheNewestAndBlocksNobody(t *testing.T) {
	ctx, reports := Listen(t.Context())
	var reporting sync.WaitGroup
	for i := range 100 {
		reporting.Go(func() { Report(ctx, strconv.Itoa(i)) })
	}
	reporting.Wait()
	Report(context.WithoutCancel(ctx), "newest")
	Report(t.Context(), "of another request")
	if got := <-reports; got != "newest" {
		t.Errorf("got %q", got)
	}
}

func TestRepeatIsDropped(t *testing.T) {
	ctx, reports := Listen(t.Context())
	Report(ctx, "same")
	<-reports
	if Report(ctx, "same"); len(reports) > 0 {
		t.Error("the text came twice")
	}
}
