package hotplug

import (
	"context"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/ledger"
)

// The driver's files are not in the ledger: a container has them while it has an attachment, and shows itself what it has.

// equip gives the GPUs and then the driver's files, and reports whether anything was missing.
func (p *pass) equip(ctx context.Context, list attachments) (changed bool, err error) {
	if changed, err = p.give(ctx, list); err != nil {
		return changed, err
	}
	ref, _ := p.ref()
	supplied, err := p.parts.Files.Supply(ref)
	return changed || supplied, err
}

// withdrawFiles must come before the last attachment is forgotten, so that a crash has it done again.
// The container controls its files, so a failure must not keep the GPU reserved.
func (p *pass) withdrawFiles() {
	if ref, known := p.ref(); known {
		if err := p.parts.Files.Withdraw(ref); err != nil {
			p.warn(api.WarnFilesLeft, "the driver's files stay in %v until it restarts: %v", p.target, err)
		}
	}
}

func (p *pass) adviseOnFiles() {
	var uuids []string
	for _, a := range p.mine(ledger.Attached) {
		uuids = union(uuids, []string{a.GPU.UUID})
	}
	ref, _ := p.ref()
	p.warnings = union(p.warnings, p.parts.Files.Advice(ref, uuids))
}
