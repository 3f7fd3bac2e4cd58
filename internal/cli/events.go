package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
)

func (a *app) eventsCommand() *cobra.Command {
	var follow bool
	cmd := &cobra.Command{
		Use:   "events",
		Short: "Show what has happened to the node's hot-plugged GPUs",
		Long: "Show the last 256 changes and notices since the daemon started. Each is one line, also with -o json.\n\n" +
			"With --follow, the command prints every new event until it is interrupted. If the daemon stops, or drops the\n" +
			"subscription because too many events are unread, the command reports that and exits with status 8.",
		Args: console.AtMost(0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, cancel := context.WithCancel(cmd.Context())
			defer cancel()
			timeout := time.AfterFunc(queryTimeout, cancel)
			events, err := a.client().Subscribe(ctx, api.SubscribeRequest{Recent: true})
			if timeout.Stop(); err != nil {
				return a.failInStream(err)
			}
			defer events.Close()
			for _, e := range events.Recent {
				a.printEvent(e)
			}
			if follow {
				return a.follow(events)
			}
			if len(events.Recent) == 0 && !a.IsStructured() {
				a.Notef("No events since the daemon started.")
			}
			return nil
		},
	}
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "keep printing events as they happen")
	addAllNamespaces(cmd)
	return cmd
}

func (a *app) follow(events *api.Subscription) error {
	for {
		if err := a.Flush(); err != nil {
			a.Exit = render.ExitStatus(api.ErrInternal)
			a.Notef("error: %v", err)
			return nil
		}
		e, err := events.Next()
		if errors.Is(err, context.Canceled) { // An interrupt is the normal way to stop following.
			return nil
		} else if err != nil {
			return a.failInStream(err)
		}
		a.printEvent(e)
	}
}

// failInStream prints an error like the events before it, under -o json or -o yaml.
func (a *app) failInStream(err error) error {
	if !a.IsStructured() {
		return err
	}
	failure := api.AsError(err)
	a.PrintStreamValue(map[string]*api.Error{"error": failure})
	a.Exit = render.ExitStatus(failure.Kind)
	return nil
}

func (a *app) printEvent(e api.Event) {
	if a.IsStructured() {
		a.PrintStreamValue(e)
		return
	}
	kind, about := string(e.Type), ""
	if at := e.Attachment; at != nil {
		about = fmt.Sprintf("%s/%s/%s  %s  %s", at.Namespace, at.Pod, at.Container, cmp.Or(at.GPU.UUID, "-"), at.State)
		if at.Reason != "" {
			about += " (" + at.Reason + ")"
		}
	}
	if n := e.Notice; n != nil {
		about = fmt.Sprintf("%s/%s/%s  %s: %s", n.Namespace, n.Pod, cmp.Or(n.Container, "-"), n.Reason, n.Message)
		if n.Warning {
			kind = "warning"
		}
	}
	fmt.Fprintln(&a.Out, render.Escape(fmt.Sprintf("%s  %4d  %-7s  %s", e.Time.Local().Format(time.RFC3339), e.Seq, kind, about)))
}
