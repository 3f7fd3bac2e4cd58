package target

import "testing"

func TestCompleteNeedsEveryField(t *testing.T) {
	for target, want := range map[Target]bool{
		{"n", "p", "u", "c"}: true,
		{"", "p", "u", "c"}:  false,
		{"n", "", "u", "c"}:  false,
		{"n", "p", "", "c"}:  false,
		{"n", "p", "u", ""}:  false,
	} {
		if got := target.Complete(); got != want {
			t.Errorf("%#v is complete: got %v", target, got)
		}
	}
}
