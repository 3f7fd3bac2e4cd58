package advice

import (
	"errors"
	"fmt"
	"testing"

	"github.com/gpuhotplug/gpuhotplug/api"
)

func TestOneLineSeparatesJoinedErrorsAndKeepsOtherLineBreaks(t *testing.T) {
	a, b, c := errors.New("a"), errors.New("b"), errors.New("c")
	for want, err := range map[string]error{
		"a":                    a,
		"a; b":                 errors.Join(a, a, b),
		"a; b; c":              errors.Join(errors.Join(a, b), c),
		"detach: a; b: retry":  api.AsError(api.Errorf(api.ErrBusy, "detach: %w: retry", errors.Join(a, b))),
		"a; b, then b; c":      fmt.Errorf("%w, then %w", errors.Join(a, b), errors.Join(b, c)),
		"open /x\nforged; b":   errors.Join(errors.New("open /x\nforged"), b),
		"no cause\nis wrapped": &api.Error{Message: "no cause\nis wrapped"},
	} {
		if got := OneLine(err); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
