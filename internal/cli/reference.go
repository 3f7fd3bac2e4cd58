package cli

import "github.com/spf13/cobra"

// Commands returns the tree of commands, for the reference to be generated from.
func Commands() *cobra.Command { return new(app).rootCommand() }

const rootHelp = `Give a running container GPUs, and take them back. Run it as root on the node of the pod.

A flag with an empty value is an error, so a script's unset variable never selects everything.

Retries:
A command that changes something sends a request ID, a random one unless --request-id gives it.
When the outcome is open, after Ctrl-C or because the daemon went away, the error names the ID.
Repeat the command with it, and the request happens once.

Output and exit status:
With -o json, stdout holds the result of the socket's method, or
` + "`" + `{"error": {"kind": ..., "message": ...}}` + "`" + `, also for bad usage. Warnings and hints go to stderr.
Characters that are not printable are escaped in both formats.

  1  internal      anything else, and a kind that this version does not know
  2  invalid       bad usage, an ambiguous target, or part of a gang
  3  not_found     no such pod, running container or GPU here, or that GPU is not hot-plugged there
  4  insufficient  not enough free GPUs
  5  busy          processes hold the GPU; the error lists them
  6  unsupported   this container or host cannot be handled safely
  7  denied        not root, refused by policy or by the API server, or the node is cordoned
  8  unavailable   the daemon or something that it needs cannot be reached, or the call was interrupted`

const attachHelp = `

A process that has already initialised CUDA must be restarted to see a new GPU.

Without -c, the container is the only one, else the one in the pod's annotation kubectl.kubernetes.io/default-container.

The device plugin picks the GPU. So --gpu reserves free GPUs until the wanted one is dealt, and releases the others
at once. It takes whole GPUs only, and an index is the one that nvidia-smi shows. With --gpu, or beside a GPU that
does not answer, the GPUs of a --gang are reserved singly.

A dry run checks the pod, the container, the driver, the kubelet's books and that the API server would admit a slave pod.
It cannot foresee the scheduler, or a file that is in the way in the container's /dev.`

const detachHelp = `

A shared GPU leaves with all of its replicas under --gpu; --id takes one of them.

Without --force, a GPU that is held stays attached. The command exits 5 and lists each process: its PID on the host
and in the container, its command, and whether it computes on the GPU or only has it open.`
