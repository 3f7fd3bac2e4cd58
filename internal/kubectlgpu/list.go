package kubectlgpu

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
)

func (a *app) listCommand() *cobra.Command {
	var (
		all                 bool
		container, selected string
	)
	cmd := &cobra.Command{
		Use:     "list [POD]",
		Aliases: []string{"ls", "get"},
		Short:   "Show the hot-plugged GPUs that pods have or wait for",
		Long:    "Show the hot-plugged GPUs that pods have or wait for, one on each line.\n\n" + podHelp,
		Example: "  kubectl gpu list\n  kubectl gpu list -A -o wide",
		RunE: func(cmd *cobra.Command, args []string) error {
			if all && len(args) > 0 {
				return errors.New("-A shows every namespace, so it takes no POD: leave out one or the other")
			}
			if err := checkSelector(selected); err != nil {
				return err
			}
			c, err := a.connect()
			var pod *corev1.Pod
			if len(args) > 0 {
				c, pod, err = a.findPod(cmd.Context(), args, container)
			}
			if err != nil {
				return err
			}
			namespace, where := c.namespace, "namespace "+c.namespace
			if all {
				namespace, where = "", "the cluster"
			} else if pod != nil {
				namespace, where = pod.Namespace, "pod "+pod.Name
			}
			found, err := c.attachments(cmd.Context(), namespace, selected)
			if err != nil {
				return err
			}
			if found = inContainer(found, container); pod != nil {
				found = ofPod(found, pod)
			}
			a.Print(map[string][]attachment{"attachments": found}, a.attachmentRows(found, all))
			if len(found) == 0 {
				a.Notef("No hot-plugged GPUs in %s.", where)
			}
			return nil
		},
	}
	cmd.Flags().BoolVarP(&all, "all-namespaces", "A", false, "show all namespaces")
	cmd.Flags().StringVarP(&container, "container", "c", "", "show only containers with this `name`")
	cmd.Flags().StringVarP(&selected, "selector", "l", "", "show only GPUs whose objects match this label `selector`, such as team=vision")
	return cmd
}

func checkSelector(text string) error {
	if _, err := labels.Parse(text); err != nil {
		return fmt.Errorf("-l %q is not a label selector: %w", text, err)
	}
	return nil
}
