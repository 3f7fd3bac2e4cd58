package cli

import (
	"context"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
)

// queryTimeout keeps a read-only command from hanging when the daemon is stuck.
const queryTimeout = 30 * time.Second

func (a *app) listCommand() *cobra.Command {
	var req api.ListRequest
	cmd := &cobra.Command{
		Use:   "list [POD]",
		Short: "List hot-plugged GPUs",
		Long:  "List this node's hot-plugged GPUs. Without a namespace, all namespaces are listed.\n\n" + podHelp,
		Args:  console.AtMost(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if all, _ := cmd.Flags().GetBool(allNamespacesFlag); all {
				req.Namespace = "" // As in kubectl, -A wins over -n.
			}
			if len(args) > 0 {
				if req.Namespace, req.Pod, err = a.podArg(cmd.Context(), args[0], req.Namespace); err != nil {
					return err
				}
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), queryTimeout)
			defer cancel()
			result, err := a.client().List(ctx, req)
			if err != nil {
				return err
			}
			a.Print(result, attachmentRows(result.Attachments, a.Output == console.Wide))
			if len(result.Attachments) == 0 && !a.IsStructured() {
				a.Notef("No hot-plugged GPUs.")
			}
			return nil
		},
	}
	cmd.Flags().StringVarP(&req.Namespace, "namespace", "n", "", "list only this `namespace`")
	addAllNamespaces(cmd)
	return cmd
}

func (a *app) gpusCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "gpus",
		Short: "Show every GPU of the node, and who has it",
		Args:  console.AtMost(0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), queryTimeout)
			defer cancel()
			result, err := a.client().GPUs(ctx)
			if err != nil {
				return err
			}
			a.Print(result, gpuRows(result.GPUs, a.Output == console.Wide))
			if len(result.GPUs) == 0 {
				a.Notef("The driver reports no GPUs on this node.")
			}
			return nil
		},
	}
	addAllNamespaces(cmd)
	return cmd
}

func (a *app) statusCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "status",
		Short: "Show whether the daemon can serve requests",
		Long: "Show the state of the daemon and its dependencies, and the requests that are waiting for GPUs.\n" +
			"The exit status is 0 when the daemon is ready, and 8 when it is not.",
		Args: console.AtMost(0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), queryTimeout)
			defer cancel()
			status, err := a.client().Status(ctx)
			if err != nil {
				return err
			}
			a.Print(status, summaryRows(status), componentRows(status.Components), queueRows(status.Queue))
			if !status.Ready {
				a.Exit = render.ExitStatus(api.ErrUnavailable)
			}
			return nil
		},
	}
}
