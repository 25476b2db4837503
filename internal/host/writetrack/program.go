package writetrack

import (
	"math/bits"

	"github.com/cilium/ebpf/asm"

	"berth.io/berth/internal/host/blockdev"
)

const (
	// programName is what bpftool lists.
	programName = "berth_track"
	// countBytes is the size of the count of sectors, which comes before the cells.
	countBytes = 8
)

// tree is the shape of the marks: a binary tree of one-byte cells, stored as a heap. Cell 1 stands for
// the whole device, cells 2n and 2n+1 for the halves of cell n, and the leaves for the chunks. Two
// neighbours on one level cover any range, so even a huge discard is marked without a loop over its chunks.
type tree struct {
	size, chunk int64
	// depth is the level of the leaves.
	depth int
}

func newTree(size, chunk int64) tree {
	// Four leaves at least, so that the cells fill whole words.
	return tree{size, chunk, max(2, bits.Len64(uint64((size-1)/chunk)))}
}

func (t tree) cells() int { return 2 << t.depth }

// span returns the bytes that a cell stands for.
func (t tree) span(cell int) blockdev.Span {
	level := bits.Len(uint(cell)) - 1
	length := t.chunk << (t.depth - level)
	start := min(int64(cell-1<<level)*length, t.size)
	return blockdev.Span{Offset: start, Length: min(length, t.size-start)}
}

// assemble returns the program that marks and counts the device's writes in the map with that descriptor.
func assemble(point tracepoint, device blockdev.Number, t tree, shared int) asm.Instructions {
	const (
		scratch, event, first, last, sectors, memory = asm.R0, asm.R1, asm.R2, asm.R3, asm.R4, asm.R5
		// minorBits is how the kernel packs a device number for its own use.
		minorBits = 20
	)
	leaves, shift := int32(1)<<t.depth, int32(bits.TrailingZeros64(uint64(t.chunk/sectorBytes)))
	program := asm.Instructions{
		asm.LoadMem(scratch, event, point.device, asm.Word),
		asm.JNE.Imm32(scratch, int32(device.Major<<minorBits|device.Minor), "end"),
		asm.LoadMem(scratch, event, point.operation, asm.Byte),
		asm.JEq.Imm(scratch, 'R', "end"),
		asm.LoadMem(sectors, event, point.sectors, asm.Word),
		asm.JEq.Imm(sectors, 0, "end"),
		asm.LoadMem(first, event, point.sector, asm.DWord),
		asm.Mov.Reg(last, first),
		asm.Add.Reg(last, sectors),
		asm.Sub.Imm(last, 1),
		asm.RSh.Imm(first, shift),
		asm.RSh.Imm(last, shift),
		// A write that no cell stands for is not counted, so Verify fails.
		asm.JGE.Imm(last, leaves, "end"),
		asm.Add.Imm(first, leaves),
		asm.Add.Imm(last, leaves),
	}
	for range t.depth {
		program = append(program,
			asm.Mov.Reg(scratch, last),
			asm.Sub.Reg(scratch, first),
			asm.JLE.Imm(scratch, 1, "mark"),
			asm.RSh.Imm(first, 1),
			asm.RSh.Imm(last, 1),
		)
	}
	// The count comes first, so whoever has taken a mark finds its write counted.
	program = append(program, asm.LoadMapValue(memory, shared, 0).WithSymbol("mark"), asm.StoreXAdd(memory, sectors, asm.DWord))
	for _, cell := range []asm.Register{first, last} {
		program = append(program,
			asm.And.Imm(cell, 2*leaves-1), // It changes nothing, but the verifier needs it.
			asm.Mov.Reg(scratch, memory),
			asm.Add.Reg(scratch, cell),
			asm.StoreImm(scratch, countBytes, 1, asm.Byte),
		)
	}
	return append(program,
		// Zero would hide the event from everyone else who traces it.
		asm.Mov.Imm(asm.R0, 1).WithSymbol("end"),
		asm.Return(),
	)
}
