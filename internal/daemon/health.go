package daemon

import (
	"context"
	"fmt"
	"time"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/advice"
)

// healthTimeout keeps status answering while a dependency hangs.
const healthTimeout = 4 * time.Second

// healthCheck checks one dependency, and describes what it found.
type healthCheck struct {
	Name  string
	Check func(context.Context) (detail string, err error)
}

// checkComponents runs the checks, and reports whether all passed.
func checkComponents(ctx context.Context, checks []healthCheck) (components []api.Component, ready bool) {
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	answers := make([]chan api.Component, len(checks))
	for i, check := range checks {
		answers[i] = make(chan api.Component, 1)
		go func() { answers[i] <- check.run(ctx) }()
	}
	ready = true
	for i, check := range checks {
		component := api.Component{Name: check.Name, Detail: fmt.Sprintf("no answer within %v", healthTimeout)}
		select {
		case component = <-answers[i]:
		case <-ctx.Done():
			if len(answers[i]) > 0 {
				component = <-answers[i]
			}
		}
		components, ready = append(components, component), ready && component.OK
	}
	return components, ready
}

func (c healthCheck) run(ctx context.Context) (component api.Component) {
	// The server's recover cannot reach this goroutine.
	defer func() {
		if r := recover(); r != nil {
			component = api.Component{Name: c.Name, Detail: fmt.Sprintf("panic: %v", r)}
		}
	}()
	detail, err := c.Check(ctx)
	if err != nil {
		detail = advice.OneLine(err)
	}
	return api.Component{Name: c.Name, OK: err == nil, Detail: detail}
}
