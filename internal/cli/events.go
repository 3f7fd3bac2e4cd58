package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
)

func (a *app) eventsCommand() *cobra.Command {
	var follow bool
	cmd := &cobra.Command{
		Use:   "events",
		Short: "Show what has happened to the node's hot-plugged GPUs",
		Long: "Show the last 256 changes and notices since the daemon started, one a line, also with -o json.\n\n" +
			"With --follow it goes on until it is interrupted, and skips nothing. If the daemon stops, or drops it for\n" +
			"leaving too much unread, it says so and exits with status 8.",
		Args: atMost(0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, cancel := context.WithCancel(cmd.Context())
			defer cancel()
			stuck := time.AfterFunc(queryTimeout, cancel)
			events, err := a.client().Subscribe(ctx, api.SubscribeRequest{Recent: true})
			if stuck.Stop(); err != nil {
				return a.failOnALine(err)
			}
			defer events.Close()
			for _, e := range events.Recent {
				a.printEvent(e)
			}
			if follow {
				return a.follow(events)
			}
			if len(events.Recent) == 0 && a.output == outputTable {
				a.notef("No events since the daemon started.")
			}
			return nil
		},
	}
	cmd.Flags().BoolVarP(&follow, "follow", "f", false, "go on printing events as they happen")
	return cmd
}

func (a *app) follow(events *api.Subscription) error {
	for {
		if err := a.flush(); err != nil {
			a.exit = exitStatus(api.ErrInternal)
			a.notef("error: %v", err)
			return nil
		}
		e, err := events.Next()
		if errors.Is(err, context.Canceled) { // the usual way to end it
			return nil
		} else if err != nil {
			return a.failOnALine(err)
		}
		a.printEvent(e)
	}
}

// failOnALine keeps to one JSON value a line.
func (a *app) failOnALine(err error) error {
	if a.output != outputJSON {
		return err
	}
	failure := api.AsError(err)
	a.printJSONLine(map[string]*api.Error{"error": failure})
	a.exit = exitStatus(failure.Kind)
	return nil
}

func (a *app) printEvent(e api.Event) {
	if a.output == outputJSON {
		a.printJSONLine(e)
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
	fmt.Fprintln(&a.out, escape(fmt.Sprintf("%s  %4d  %-7s  %s", e.Time.Local().Format(time.RFC3339), e.Seq, kind, about)))
}
