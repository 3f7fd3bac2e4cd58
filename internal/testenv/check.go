package testenv

import (
	"errors"
	"strings"
	"testing"
	"time"
)

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// WantError ends the test unless err is of a kind and mentions a text.
func WantError(t testing.TB, err, kind error, text string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want %q with %q", err, kind, text)
	}
}

// Eventually waits for a condition that sends no signal. Its limit only keeps a broken test from hanging.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for tick, limit := time.Tick(time.Millisecond), time.After(time.Minute); !condition(); {
		select {
		case <-tick:
		case <-limit:
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}
