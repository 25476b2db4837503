package filesystem

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"os"
	"regexp"
	"strconv"
	"strings"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model/placement"
)

// spareSpans returns the parts of a cleanly unmounted image that hold nothing, and that FITRIM
// passes over: what lies past the filesystem's end, and what that has set aside for itself.
func spareSpans(ctx context.Context, fsType string, image *os.File) (spans []blockdev.Span, err error) {
	var end int64
	if fsType == placement.Ext4 {
		spans, end, err = spareInExt4(ctx, image.Name())
	} else {
		spans, end, err = spareInXFS(image)
	}
	info, failure := image.Stat()
	if err = errors.Join(err, failure); err != nil {
		return nil, err
	}
	if end <= 0 || end > info.Size() {
		return nil, errors.New("its filesystem does not say how large it is")
	}
	return append(spans, blockdev.Span{Offset: end, Length: info.Size() - end}), nil
}

// spareInExt4 finds the inodes and bitmaps that are not initialised, and the padding of the backups of its superblock and descriptors.
func spareInExt4(ctx context.Context, path string) (spans []blockdev.Span, end int64, _ error) {
	const superBytes = 1024
	report, err := command.Run(ctx, "dumpe2fs", path)
	if err != nil {
		return nil, 0, err
	}
	finder := func(pattern string) func(string) int64 {
		expression := regexp.MustCompile(`(?m)` + pattern)
		return func(text string) int64 { return cmp.Or(numbers(expression, text)...) }
	}
	groups := strings.Split(string(report), "\nGroup ")
	for len(groups) > 1 && !strings.HasPrefix(groups[1], "0:") { // The superblock's "Group descriptor size" begins alike.
		groups = append([]string{groups[0] + "\n" + groups[1]}, groups[2:]...)
	}
	block, inode, inodes := finder(`^Block size: +(\d+)$`)(groups[0]), finder(`^Inode size:\s+(\d+)$`)(groups[0]), finder(`^Inodes per group: +(\d+)$`)(groups[0])
	table, unused, backup := finder(`Inode table at (\d+)`), finder(`(\d+) unused inodes`), finder(`Backup superblock at (\d+)`)
	blockBitmap, inodeBitmap := finder(`Block bitmap at (\d+)`), finder(`Inode bitmap at (\d+)`)
	firstReserved, lastReserved := finder(`Reserved GDT blocks at (\d+)`), finder(`Reserved GDT blocks at \d+-(\d+)`)
	add := func(first, skip, length int64) {
		if first != 0 {
			spans = append(spans, blockdev.Span{Offset: first*block + skip, Length: length})
		}
	}
	for i, group := range groups[1:] {
		add(table(group), (inodes-unused(group))*inode, unused(group)*inode)
		if strings.Contains(group, "BLOCK_UNINIT") {
			add(blockBitmap(group), 0, block)
		}
		if strings.Contains(group, "INODE_UNINIT") {
			add(inodeBitmap(group), 0, block)
		}
		if i > 0 {
			add(backup(group), superBytes, block-superBytes)
			add(firstReserved(group), 0, (lastReserved(group)-firstReserved(group)+1)*block)
		}
	}
	return spans, finder(`^Block count: +(\d+)$`)(groups[0]) * block, nil
}

// spareInXFS finds the blocks on each allocation group's free list.
func spareInXFS(image *os.File) (spans []blockdev.Span, end int64, _ error) {
	const listHeader = 36
	be, super := binary.BigEndian, make([]byte, 512)
	if _, err := image.ReadAt(super, 0); err != nil {
		return nil, 0, err
	}
	block, groupBlocks, groups, sector := int64(be.Uint32(super[4:])), int64(be.Uint32(super[84:])), int64(be.Uint32(super[88:])), int64(be.Uint16(super[102:]))
	head := make([]byte, 4*sector)
	for group := range groups {
		start := group * groupBlocks * block
		if _, err := image.ReadAt(head, start); err != nil {
			return nil, 0, err
		}
		free, list := head[sector:], head[3*sector:]
		if sector < 512 || string(free[:4]) != "XAGF" || string(list[:4]) != "XAFL" {
			return nil, 0, errors.New("its allocation groups are not as mkfs.xfs makes them")
		}
		first, count, slots := int64(be.Uint32(free[40:])), int64(be.Uint32(free[48:])), (sector-listHeader)/4
		for i := range min(count, slots) {
			spans = append(spans, blockdev.Span{Offset: start + int64(be.Uint32(list[listHeader+(first+i)%slots*4:]))*block, Length: block})
		}
	}
	return spans, int64(be.Uint64(super[8:])) * block, nil
}

// numbers returns what an expression's first group matches in a program's report.
func numbers(expression *regexp.Regexp, text string) (found []int64) {
	for _, match := range expression.FindAllStringSubmatch(text, -1) {
		if number, err := strconv.ParseInt(match[1], 10, 64); err == nil {
			found = append(found, number)
		}
	}
	return found
}
