package kubectlgpu

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/console"
	"github.com/gpuhotplug/gpuhotplug/internal/cli/render"
)

const nodesHelp = `Show what has become of each GPU node's GPUs. This needs permission to list nodes and pods in the whole cluster.
Nodes that use DRA are shown if you may also list resourceslices and resourceclaims.

  FROM         DRA or the device plugin, if any node uses DRA
  GPUS         allocatable GPUs
  PODS         GPUs that ordinary pods have from their specs or claims
  HOT-PLUGGED  GPUs that are reserved for hot-plugging
  RESERVED     GPUs that are reserved for a request that waits for more
  FREE         the rest
  WAITING      GPUs that requests wait for
  ON-DEMAND    units of gpuhotplug.io/on-demand that are used, and allocatable`

func (a *app) nodesCommand() *cobra.Command {
	var selected string
	cmd := &cobra.Command{
		Use:     "nodes",
		Aliases: []string{"node"},
		Short:   "Show how each node's GPUs are used",
		Long:    nodesHelp,
		Example: "  kubectl gpu nodes\n  kubectl gpu nodes -l nvidia.com/gpu.product=Tesla-T4 -o wide",
		Args:    console.AtMost(0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := checkSelector(selected); err != nil {
				return err
			}
			c, err := a.connect()
			if err != nil {
				return err
			}
			dra, draErr := c.draState(cmd.Context())
			if draErr != nil && !errors.Is(draErr, api.ErrDenied) {
				return draErr
			}
			nodes, err := c.usage(cmd.Context(), selected, dra)
			if err != nil {
				return err
			}
			if draErr != nil {
				a.Notef("warning: nodes that use DRA are not shown: %v", draErr)
			}
			if err := c.countWaiting(cmd.Context(), nodes); err != nil {
				a.Notef("warning: waiting requests are not shown: %v", err)
			}
			rows := nodes.sorted()
			a.Print(map[string][]nodeUsage{"nodes": rows}, nodeRows(rows, a.Output == console.Wide))
			if len(rows) == 0 && draErr == nil {
				a.Notef("No node has GPUs.")
			}
			return nil
		},
	}
	cmd.Flags().StringVarP(&selected, "selector", "l", "", "show only nodes that match this label `selector`")
	cmd.Flags().BoolP("all-namespaces", "A", false, "count the pods of all namespaces, which is the default")
	return cmd
}

func nodeRows(nodes []nodeUsage, wide bool) render.Table {
	if len(nodes) == 0 {
		return nil
	}
	number := func(n int64) string { return strconv.FormatInt(n, 10) }
	rows := render.Table{{"NODE", "STATUS", "FROM", "RESOURCE", "GPUS", "PODS", "HOT-PLUGGED", "RESERVED", "FREE", "WAITING", "ON-DEMAND", "MODEL"}}
	var showFrom, showResource, showReserved bool
	for _, n := range nodes {
		showFrom = showFrom || n.DRA
		showResource, showReserved = showResource || wide || n.Resource != wholeGPU, showReserved || wide || n.Reserved > 0
	}
	for _, n := range nodes {
		var from, resource, reserved, waiting, onDemand, model string
		if n.DRA {
			from = "DRA"
		} else if showFrom {
			from = "device-plugin"
		}
		if showResource {
			resource = n.Resource
		}
		if showReserved {
			reserved = number(n.Reserved)
		}
		if n.Waiting != nil {
			waiting = number(*n.Waiting)
		}
		if n.OnDemand != (units{}) {
			onDemand = fmt.Sprintf("%d/%d", n.OnDemand.Used, n.OnDemand.Allocatable)
		}
		if wide {
			model = n.Model
		}
		rows = append(rows, []string{n.Name, n.Status, from, resource, number(n.Allocatable), number(n.Pods), number(n.HotPlugged), reserved, number(n.Free), waiting, onDemand, model})
	}
	return rows.WithoutEmpty("FROM", "RESOURCE", "RESERVED", "ON-DEMAND", "MODEL")
}
