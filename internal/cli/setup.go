package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/discover"
	"github.com/gpuhotplug/gpuhotplug/internal/setup"
)

const setupHelp = `Create the namespaces, PriorityClass, roles and admission policies that gpuhotplug needs, and write the daemon's
own credential. The admin's credential is not kept. It is safe to run again, which repairs what is missing.
With --node and --credential it makes a node's credential on another machine.

--print asks no cluster, and prints what all nodes share. With --node it adds that node's identity; without,
--self-service is for every node.

--uninstall concerns one node. It detaches all of its GPUs, removes its credential and, given --kubeconfig,
revokes its identity. With --cluster it removes everything instead, unless a node still has a slave pod.`

// setupFlags are the flags of all that setup can do.
type setupFlags struct {
	setup.Options
	priority                         int32
	print, uninstall, cluster, force bool
}

func (a *app) setupCommand() *cobra.Command {
	var f setupFlags
	cmd := &cobra.Command{
		Use:   "setup --kubeconfig ADMIN_KUBECONFIG",
		Short: "Prepare the cluster, and write this node's credential",
		Long:  setupHelp,
		Example: `  gpuhotplugctl setup --kubeconfig /etc/kubernetes/admin.conf
  gpuhotplugctl setup --kubeconfig ~/.kube/config --node gpu-7 --credential gpu-7.kubeconfig
  gpuhotplugctl setup --print >gpuhotplug.yaml
  gpuhotplugctl setup --uninstall --kubeconfig /etc/kubernetes/admin.conf`,
		Args: atMost(0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := f.check(cmd); err != nil {
				return err
			}
			if cmd.Flags().Changed("priority") {
				f.Priority = &f.priority
			}
			if err := a.runSetup(cmd.Context(), f); err != nil {
				return api.AsError(err)
			}
			return nil
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&f.Kubeconfig, "kubeconfig", "", "kubeconfig `file` of a cluster admin")
	flags.StringVar(&f.Node, "node", "", "the node's `name` in the cluster (default: the one that the running kubelet has, or else the hostname)")
	flags.Int32Var(&f.priority, "priority", setup.DefaultPriority, "`priority` of slave pods; fixed by the cluster's first setup")
	flags.StringVar(&f.Credential, "credential", setup.DefaultCredential, "`file` to write the daemon's credential to")
	flags.StringVar(&f.Server, "server", "", "`URL` at which the node reaches the API server (default: the one in --kubeconfig)")
	flags.BoolVar(&f.BeforeJoin, "before-join", false, "accept a node that has not joined the cluster yet")
	flags.BoolVar(&f.SelfService, "self-service", false, "also let the node read all pods and namespaces, as self-service needs; a later setup keeps that")
	flags.BoolVar(&f.NoPolicy, "no-policy", false, "leave out the admission policies, as --print must for Kubernetes before 1.30")
	flags.BoolVar(&f.print, "print", false, "print the manifests, and change nothing")
	flags.BoolVar(&f.uninstall, "uninstall", false, "detach the node's GPUs, and remove its credential and identity")
	flags.BoolVar(&f.force, "force", false, "with --uninstall, end the processes that hold the GPUs")
	flags.BoolVar(&f.cluster, "cluster", false, "with --uninstall, remove gpuhotplug from the whole cluster")
	return cmd
}

// check refuses a flag that would have no effect.
func (f setupFlags) check(cmd *cobra.Command) (err error) {
	mode, takes := "", []string{"node", "credential", "priority", "server", "before-join", "self-service", "no-policy"}
	switch {
	case f.uninstall && f.cluster:
		mode, takes = "--uninstall --cluster", []string{"uninstall", "cluster", "credential"}
	case f.uninstall:
		mode, takes = "--uninstall", []string{"uninstall", "force", "node", "credential"}
	case f.print:
		mode, takes = "--print", []string{"print", "node", "priority", "self-service", "no-policy"}
	}
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		off := flag.Value.Type() == "bool" && flag.Value.String() == "false"
		switch {
		case !flag.Changed || off || flag.Name == "kubeconfig" || slices.Contains(takes, flag.Name):
		case mode == "":
			err = fmt.Errorf("--%s needs --uninstall", flag.Name)
		default:
			err = fmt.Errorf("--%s does not go with %s", flag.Name, mode)
		}
	})
	if err == nil && f.Kubeconfig == "" && (mode == "" || f.cluster) {
		return errors.New("give --kubeconfig the file of a cluster admin")
	}
	return err
}

func (a *app) runSetup(ctx context.Context, f setupFlags) error {
	switch {
	case f.print:
		return a.printManifests(f.Options)
	case f.cluster:
		return a.printRemoval(setup.UninstallCluster(ctx, f.Options))
	}
	if _, err := os.Stat(f.Kubeconfig); (err == nil || f.Kubeconfig == "") && f.Node == "" { // setup reports a missing file
		if kubelet, err := (discover.Host{Root: "/"}).Find(); err == nil {
			f.LocalNode = kubelet.NodeName
		}
	}
	if f.uninstall {
		return a.printRemoval(setup.Uninstall(ctx, f.Options, a.client(), f.force))
	}
	return a.printSetup(setup.Run(ctx, f.Options))
}
