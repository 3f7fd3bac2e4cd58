package chaos

import (
	"context"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
)

// operate attaches, detaches and uses GPUs at random until ctx ends.
func (r *run) operate(ctx context.Context, random *rand.Rand) {
	for pause(ctx, random, 400*time.Millisecond) {
		r.operating.RLock()
		pod := pick(random, notebooks())
		switch roll := random.IntN(10); {
		case roll < 4:
			r.ctl(append([]string{"attach", pod}, pick(random, [][]string{nil, nil, {"--count=2"}, {"--count=2", "--gang"}, {"--count=3"}})...))
		case roll < 8:
			r.ctl(append([]string{"detach", pod}, pick(random, [][]string{nil, {"--gpu", strconv.Itoa(random.IntN(gpus))}, {"--force", "--grace=500ms"}})...))
		default:
			r.hold(pod, pick(random, []string{"hold", "cling"}))
		}
		r.operating.RUnlock()
	}
}

func (r *run) ctl(args []string) {
	answer := r.node.Ctl(args...)
	if answer.Error == nil {
		r.count(args[0] + ": done")
		return
	}
	r.count(args[0] + ": " + string(answer.Error.Kind))
	// The fault that removes device nodes can strike in the middle of an attach.
	nodeRemoved := answer.Error.Kind == api.ErrUnsupported && strings.HasPrefix(answer.Error.Message, "/dev/nvidia")
	if !nodeRemoved && !slices.Contains([]api.Kind{api.ErrInvalid, api.ErrNotFound, api.ErrInsufficient, api.ErrBusy, api.ErrUnavailable}, answer.Error.Kind) {
		r.Errorf("%q: %v", args, answer.Output)
	}
}

// hold starts a process that keeps one of the pod's GPUs open, if it has any.
func (r *run) hold(pod, how string) {
	if c, ok := r.container(pod); ok && r.node.TryIn(c, "sh", "-c", `set -- /dev/nvidia[0-9]; exec /probe -d "$0" "$1"`, how).Exit == 0 {
		r.count("holders started")
	}
}

func pick[E any](random *rand.Rand, list []E) E { return list[random.IntN(len(list))] }
