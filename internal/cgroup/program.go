package cgroup

import (
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"

	"github.com/gpuhotplug/gpuhotplug/api"
	"github.com/gpuhotplug/gpuhotplug/internal/device"
)

// The fields of struct bpf_cgroup_dev_ctx, which a device program gets in R1.
const (
	accessTypeOffset = 0
	majorOffset      = 4
	minorOffset      = 8

	readWrite = (unix.BPF_DEVCG_ACC_READ | unix.BPF_DEVCG_ACC_WRITE) << 16
)

// program is the code of a BPF_CGROUP_DEVICE program.
type program []asm.Instruction

// newProgram drops metadata, which makes instructions comparable.
func newProgram(code asm.Instructions) program {
	p := make(program, len(code))
	for i, ins := range code {
		p[i] = asm.Instruction{OpCode: ins.OpCode, Dst: ins.Dst, Src: ins.Src, Offset: ins.Offset, Constant: ins.Constant}
	}
	return p
}

// allows interprets the program for a read-write open of d: the kernel has no test run for this program type.
// It knows the instructions that runtimes, systemd and NVIDIA's hook emit, and refuses to guess at others.
func (p program) allows(d device.Number) (bool, error) {
	fields := map[int16]uint32{accessTypeOffset: readWrite | unix.BPF_DEVCG_DEV_CHAR, majorOffset: d.Major, minorOffset: d.Minor}
	var regs [16]uint64
	contextIntact := true
	for pc := 0; pc < len(p); pc++ {
		ins := p[pc]
		class := ins.OpCode.Class()
		dst, operand := &regs[ins.Dst&15], uint64(ins.Constant)
		if ins.OpCode.Source() == asm.RegSource {
			operand = regs[ins.Src&15]
		}
		known := false
		switch {
		case ins.OpCode == asm.Return().OpCode:
			return regs[asm.R0]&1 == 1, nil
		case ins.OpCode == asm.LoadMemOp(asm.Word):
			field, ok := fields[ins.Offset]
			*dst, known = uint64(field), ok && ins.Src == asm.R1 && contextIntact
		case class.IsALU() && ins.Offset == 0:
			*dst, known = compute(ins.OpCode.ALUOp(), *dst, operand, class == asm.ALU64Class)
		case class.IsJump() && ins.Offset >= 0:
			var taken bool
			if taken, known = compare(ins.OpCode.JumpOp(), *dst, operand, class == asm.JumpClass); taken {
				pc += int(ins.Offset)
			}
		}
		if !known {
			return false, api.Errorf(api.ErrUnsupported, "a device program has an instruction that gpuhotplug cannot judge (opcode %#x): see who attached it with `bpftool cgroup tree`", uint16(ins.OpCode))
		}
		contextIntact = contextIntact && (class.IsJump() || ins.Dst != asm.R1)
	}
	return false, api.Errorf(api.ErrUnsupported, "a device program ends without a verdict: see who attached it with `bpftool cgroup tree`")
}

func compute(op asm.ALUOp, a, b uint64, wide bool) (result uint64, known bool) {
	mask, shift := ^uint64(0), b&63
	if !wide {
		mask, shift = 1<<32-1, b&31
	}
	switch a &= mask; op {
	case asm.Mov:
		result = b
	case asm.And:
		result = a & b
	case asm.Or:
		result = a | b
	case asm.LSh:
		result = a << shift
	case asm.RSh:
		result = a >> shift
	default:
		return 0, false
	}
	return result & mask, true
}

func compare(op asm.JumpOp, a, b uint64, wide bool) (taken, known bool) {
	if !wide {
		a, b = uint64(uint32(a)), uint64(uint32(b))
	}
	switch op {
	case asm.Ja:
		return true, wide // the 32-bit form keeps its distance elsewhere
	case asm.JEq:
		return a == b, true
	case asm.JNE:
		return a != b, true
	case asm.JSet:
		return a&b != 0, true
	}
	return false, false
}

// named returns each two constants that the program compares with in a row.
// Every known generator tests a rule's major and then its minor, so its devices are among them.
func (p program) named() []device.Number {
	var named []device.Number
	var previous uint32
	for _, ins := range p {
		if op := ins.OpCode.JumpOp(); (op == asm.JNE || op == asm.JEq) && ins.OpCode.Source() == asm.ImmSource {
			named = append(named, device.Number{Major: previous, Minor: uint32(ins.Constant)})
			previous = uint32(ins.Constant)
		}
	}
	return named
}
