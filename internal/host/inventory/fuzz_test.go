package inventory

import (
	"net/url"
	"os"
	"regexp"
	"strings"
	"testing"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed/sysfstree"
)

var (
	printable = regexp.MustCompile(`^[!-~]+$`)
	dnsLabel  = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)
)

func FuzzScan(f *testing.F) {
	targets := [][2]string{
		{"sda", "size"}, {"sda", "dev"}, {"sda", "diskseq"}, {"sda", "stat"}, {"sda", "partition"}, {"sda", "device/wwid"},
		{"sdb", "device/vpd_pg80"}, {"sdb", "device/model"}, {"sdb1", "start"}, {"sdb1", "partition"}, {"dm-0", "dm/uuid"},
		{"md0", "md/uuid"}, {"loop0", "loop/backing_file"}, {"loop0", "loop/offset"}, {"nvme0n1", "wwid"}, {"nvme0n1", "nsid"},
	}
	tree := sysfstree.New(f)
	tree.SAS(sysfstree.Disk{Name: "sda", WWID: "naa.5"})
	tree.SAS(sysfstree.Disk{Name: "sdb", Serial: "B"})
	tree.Partition("sdb", "sdb1", 1)
	tree.Mapper("dm-0", "mpatha", "mpath-35", "sda")
	tree.Array("md0", "1f", "sdb1")
	tree.Loop(sysfstree.Disk{Name: "loop0"}, "/srv/disk.img", 0)
	tree.NVMe(sysfstree.Disk{Name: "nvme0n1", Serial: "N"})
	tree.Virtio(sysfstree.Disk{Name: "vda", Serial: "bystander"})
	for i := range targets {
		for _, seed := range []string{"", "1\n", "-1", "9223372036854775807", "\x00\x80\xff\xffé \xff", "mpath-", tree.Dev + "/loop0"} {
			f.Add(uint8(i), []byte(seed))
		}
	}
	inv := New(Options{Sys: tree.Sys, Dev: tree.Dev, Proc: tree.Proc})
	f.Fuzz(func(t *testing.T, which uint8, content []byte) {
		target := targets[int(which)%len(targets)]
		path := tree.Attribute(target[0], target[1])
		original, _ := os.ReadFile(path) // absent reads as empty
		write := func(data []byte) {
			if err := os.WriteFile(path, data, 0o644); err != nil {
				t.Fatal(err)
			}
		}
		write(content)
		defer write(original)
		snapshot, err := inv.Scan()
		if err != nil {
			t.Fatal(err)
		}
		seen := map[model.DiskID]bool{}
		for _, d := range snapshot.Disks {
			if !printable.MatchString(string(d.ID)) || d.SizeBytes <= 0 && d.Fault == "" || seen[d.ID] && !d.Ambiguous {
				t.Errorf("got %+v", d)
			}
			seen[d.ID] = true
			_, _ = inv.Counters(d) // it may fail, but not panic
		}
		if !seen["serial:bystander"] {
			t.Error("one device's nonsense hid another disk")
		}
	})
}

func FuzzID(f *testing.F) {
	for _, seed := range []string{"", "-", "loop:/", "a b%20\xff", strings.Repeat("a-", 60)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if back, err := url.PathUnescape(escape(text)); err != nil || back != text {
			t.Errorf("%q came back as %q: %v", text, back, err)
		}
		if short := model.DiskID(text).Short(); !dnsLabel.MatchString(short) {
			t.Errorf("%q is no DNS label", short)
		}
	})
}

func FuzzSignatures(f *testing.F) {
	for _, seed := range []string{"", "{}", "null", `{"signatures":[]}`, `{"signatures":[{"type":"ext4","label":"a\nb"},null]}`} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, report []byte) {
		text := strings.TrimSpace(string(report))
		if found, err := parseSignatures(report); err == nil && len(found) == 0 && text != "" && !strings.Contains(text, "[") {
			t.Errorf("%q passed for a blank disk", report)
		}
	})
}
