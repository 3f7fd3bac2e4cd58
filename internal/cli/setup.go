package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
	"github.com/gpuhotplug/gpuhotplug/internal/discover"
	"github.com/gpuhotplug/gpuhotplug/internal/setup"
)

const setupHelp = `Create the namespaces, PriorityClass, roles and admission policies that gpuhotplug needs, and write the daemon's
own credential. The admin's credential is not kept. You can safely run setup again to restore anything that is missing.
With --node and --credential, you can create a node's credential on another machine.

Like kubectl, setup reads --kubeconfig, or else the files in KUBECONFIG, or else ~/.kube/config. It looks for an address
of the API server that accepts the node's token, and checks the credential there before it writes it.

--print prints the manifests that all nodes share, without contacting a cluster. With --node, it adds that node's identity.
Without --node, --self-service applies to every node.

--list lists the nodes' identities, and --prune removes those of the nodes that are gone.

--uninstall removes gpuhotplug from one node. It detaches all of the node's GPUs and removes its credential. With --revoke,
--kubeconfig or --context, it also revokes the node's identity. With --cluster, it removes all cluster objects instead,
unless the Helm chart is installed or a node still has a slave pod. --cluster needs --kubeconfig or --context.`

// setupFlags holds the flags of all of setup's modes.
type setupFlags struct {
	options                                       setup.Options
	priority                                      int32
	print, list, prune, uninstall, cluster, force bool
}

func (a *app) setupCommand() *cobra.Command {
	var f setupFlags
	cmd := &cobra.Command{
		Use:   "setup",
		Short: "Prepare the cluster, and write this node's credential",
		Long:  setupHelp,
		Example: `  gpuhotplugctl setup --kubeconfig /etc/kubernetes/admin.conf
  gpuhotplugctl setup --context prod --node gpu-7 --credential gpu-7.kubeconfig
  gpuhotplugctl setup --print >gpuhotplug.yaml
  gpuhotplugctl setup --prune
  gpuhotplugctl setup --uninstall --revoke`,
		Args: console.AtMost(0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := f.check(cmd, a.Output); err != nil {
				return err
			}
			if cmd.Flags().Changed("priority") {
				f.options.Priority = &f.priority
			}
			if err := a.runSetup(cmd.Context(), f); err != nil {
				return api.AsError(err)
			}
			return nil
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&f.options.Kubeconfig, "kubeconfig", "", "kubeconfig `file` of a cluster admin (default: the files in KUBECONFIG, or else ~/.kube/config)")
	flags.StringVar(&f.options.Context, "context", "", "`name` of the kubeconfig context to use (default: the current context)")
	flags.StringVar(&f.options.Node, "node", "", "the node's `name` in the cluster (default: the running kubelet's node name, or else the hostname)")
	flags.Int32Var(&f.priority, "priority", setup.DefaultPriority, "`priority` of slave pods; the first setup of a cluster fixes it for all nodes")
	flags.StringVar(&f.options.Credential, "credential", setup.DefaultCredential, "`file` to write the daemon's credential to, or - for stdout")
	flags.StringVar(&f.options.Server, "server", "", "`URL` at which the node reaches the API server (default: the first that works of the kubelet's, the admin's and those that the cluster publishes)")
	flags.BoolVar(&f.options.BeforeJoin, "before-join", false, "accept a node that has not joined the cluster yet")
	flags.BoolVar(&f.options.SelfService, "self-service", false, "also let the node read all pods and namespaces, which self-service needs; a later setup keeps this permission")
	flags.BoolVar(&f.options.NoPolicy, "no-policy", false, "leave out the admission policies; use it with --print for Kubernetes before 1.30")
	flags.BoolVar(&f.print, "print", false, "print the manifests, and change nothing")
	flags.BoolVar(&f.list, "list", false, "list the nodes' identities, and change nothing")
	flags.BoolVar(&f.prune, "prune", false, "remove the identities of the nodes that are gone")
	flags.DurationVar(&f.options.JoinTimeout, "join-timeout", setup.DefaultJoinTimeout, "with --list or --prune, the `duration` after which a node that has not joined counts as gone")
	flags.BoolVar(&f.uninstall, "uninstall", false, "detach the node's GPUs, and remove its credential")
	flags.BoolVar(&f.options.Revoke, "revoke", false, "with --uninstall, also remove the node's identity; --kubeconfig and --context imply it")
	flags.BoolVar(&f.force, "force", false, "with --uninstall, kill the processes that hold the GPUs")
	flags.BoolVar(&f.cluster, "cluster", false, "with --uninstall, remove gpuhotplug from the whole cluster")
	return cmd
}

// check rejects flags that would have no effect.
func (f setupFlags) check(cmd *cobra.Command, output string) error {
	mode, takes := "", []string{"node", "credential", "priority", "server", "before-join", "self-service", "no-policy"}
	switch {
	case f.uninstall && f.cluster:
		mode, takes = "--uninstall --cluster", []string{"uninstall", "cluster", "credential"}
	case f.uninstall:
		mode, takes = "--uninstall", []string{"uninstall", "force", "revoke", "node", "credential"}
	case f.print:
		mode, takes = "--print", []string{"print", "node", "priority", "self-service", "no-policy"}
	case f.list:
		mode, takes = "--list", []string{"list", "join-timeout"}
	case f.prune:
		mode, takes = "--prune", []string{"prune", "join-timeout"}
	}
	var errs []error
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		off := flag.Value.Type() == "bool" && flag.Value.String() == "false"
		switch {
		case !flag.Changed || off || flag.Name == "kubeconfig" || flag.Name == "context" || slices.Contains(takes, flag.Name):
		case mode == "" && flag.Name == "join-timeout":
			errs = append(errs, errors.New("--join-timeout needs --list or --prune"))
		case mode == "":
			errs = append(errs, fmt.Errorf("--%s needs --uninstall", flag.Name))
		default:
			errs = append(errs, fmt.Errorf("--%s cannot be used with %s", flag.Name, mode))
		}
	})
	if len(errs) > 0 {
		return errors.Join(errs...)
	}
	return f.checkValues(output)
}

func (f setupFlags) checkValues(output string) error {
	toStdout := f.options.Credential == setup.Stdout
	switch {
	case f.cluster && f.options.Kubeconfig == "" && f.options.Context == "":
		return errors.New("--cluster does not act on whichever cluster is current: give --kubeconfig or --context")
	case f.options.JoinTimeout < 0:
		return errors.New("--join-timeout is negative: give a duration such as 24h, or 0")
	case toStdout && f.uninstall:
		return errors.New("--credential - cannot be used with --uninstall: name the file to remove")
	case toStdout && output == console.JSON:
		return errors.New("--credential - prints only the credential, so it cannot be used with -o json")
	}
	return nil
}

func (a *app) runSetup(ctx context.Context, f setupFlags) error {
	switch {
	case f.print:
		return a.printManifests(f.options)
	case f.list:
		return a.printIdentities(setup.Identities(ctx, f.options))
	case f.prune:
		return a.printRemoval(setup.Prune(ctx, f.options))
	case f.cluster:
		return a.printRemoval(setup.UninstallCluster(ctx, f.options))
	}
	if f.uninstall || f.options.HasKubeconfig() { // The setup package reports a missing file.
		host := discover.Host{Root: "/"}
		if kubelet, err := host.Find(); err == nil {
			f.options.LocalNode = kubelet.NodeName
			f.options.LocalAPIServer, _ = host.APIServer(kubelet) // Setup has other sources for the address.
		}
	}
	if f.uninstall {
		return a.printRemoval(setup.Uninstall(ctx, f.options, a.client(), f.force))
	}
	return a.printSetup(setup.Run(ctx, f.options))
}
