package cli

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/discover"
	"github.com/gpuhotplug/gpuhotplug/internal/setup"
)

func (a *app) setupCommand() *cobra.Command {
	var (
		opts     setup.Options
		priority int32
	)
	cmd := &cobra.Command{
		Use:   "setup --kubeconfig ADMIN_KUBECONFIG",
		Short: "Prepare the cluster, and write this node's credential",
		Long: "Create the namespaces, PriorityClass and roles that gpuhotplug needs, and write the daemon's own credential.\n" +
			"The admin's credential is not kept. It is safe to run again.",
		Example: "  gpuhotplugctl setup --kubeconfig /etc/kubernetes/admin.conf",
		Args:    atMost(0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if opts.Kubeconfig == "" {
				return errors.New("give --kubeconfig the file of a cluster admin")
			}
			if cmd.Flags().Changed("priority") {
				opts.Priority = &priority
			}
			if _, err := os.Stat(opts.Kubeconfig); err == nil && opts.Node == "" { // Run reports a missing file
				if kubelet, err := (discover.Host{Root: "/"}).Find(); err == nil {
					opts.Node = kubelet.NodeName
				}
			}
			result, err := setup.Run(cmd.Context(), opts)
			if err != nil {
				return api.AsError(err)
			}
			a.print(result, table{
				{"Node:", result.Node},
				{"Credential:", result.Credential},
				{"Service account:", result.ServiceAccount},
				{"Priority:", fmt.Sprint(result.Priority)},
			})
			a.notef("note: if the daemon is not running yet, start it with `systemctl enable --now gpuhotplugd`")
			return nil
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&opts.Kubeconfig, "kubeconfig", "", "kubeconfig `file` of a cluster admin")
	flags.StringVar(&opts.Node, "node", "", "this node's `name` in the cluster (default: the one that the running kubelet has, or else the hostname)")
	flags.Int32Var(&priority, "priority", setup.DefaultPriority, "`priority` of slave pods; fixed by the cluster's first setup")
	flags.StringVar(&opts.Credential, "credential", setup.DefaultCredential, "`file` to write the daemon's credential to")
	return cmd
}
