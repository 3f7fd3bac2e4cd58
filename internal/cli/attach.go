package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
)

func (a *app) attachCommand() *cobra.Command {
	req := api.AttachRequest{Count: new(int)}
	cmd := &cobra.Command{
		Use:   "attach POD",
		Short: "Give a running container more GPUs",
		Long:  "Give a running container more of this node's GPUs: all that are asked for, or none.\n\n" + podHelp,
		Example: `  gpuhotplugctl attach notebook
  gpuhotplugctl attach ml/trainer -c main --count 2 --gang`,
		Args: atMost(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) == 0 {
				return errors.New("name the pod to attach to")
			}
			if req.Namespace, req.Pod, err = splitPod(args[0], req.Namespace); err != nil {
				return err
			}
			if *req.Count < 1 {
				return fmt.Errorf("--count is %d: ask for 1 GPU or more", *req.Count)
			}
			result, err := a.client().Attach(cmd.Context(), req)
			if err != nil {
				return err
			}
			a.printChange(result)
			a.notef("note: a process that has already initialised CUDA must be restarted to see a new GPU")
			return nil
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&req.Namespace, "namespace", "n", "", "the pod's `namespace` (default \"default\")")
	flags.StringVarP(&req.Container, "container", "c", "", "`name` of the container (default: the only one, or the pod's default)")
	flags.IntVar(req.Count, "count", 1, "how many GPUs to add")
	flags.BoolVar(&req.Gang, "gang", false, "reserve the GPUs together, so that they are well connected; they also leave together")
	addRequestID(cmd, &req.RequestID)
	return cmd
}

func (a *app) printChange(result api.Result) {
	a.print(result, attachmentRows(result.Attachments))
	for _, warning := range result.Warnings {
		a.notef("warning: %s (%s)", warning.Message, warning.Code)
	}
}
