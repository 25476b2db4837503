package kernellog

import (
	"strings"
	"testing"
)

var records = map[string]string{
	"3,901,5140900,-;I/O error, dev loop3, sector 0 op 0x1:(WRITE) flags 0x8800 phys_seg 1 prio class 2\n":                   "loop3",
	"3,902,5140901,-,caller=C1;critical medium error, dev nvme0n1, sector 77 op 0x0:(READ) flags 0x0\n SUBSYSTEM=block\n":    "nvme0n1",
	"3,909,5140908,-;critical medium error, dev nvme10c3n2, sector 77 op 0x0:(READ) flags 0x2000000\n":                       "nvme10n2",
	"3,903,5140902,-;blk_update_request: I/O error, dev sda, sector 8 op 0x0:(READ) flags 0x80700 phys_seg 1 prio class 0\n": "sda",
	"3,904,5140903,-;critical target error, dev sda, sector 8 op 0x3:(DISCARD) flags 0x0\n":                                  "",
	"3,905,5140904,-;critical space allocation error, dev sda, sector 8 op 0x1:(WRITE) flags 0x0\n":                          "",
	"3,906,5140905,-;recoverable transport error, dev sda, sector 8 op 0x1:(WRITE) flags 0x0\n":                              "",
	"11,907,5140906,-;I/O error, dev sda, sector 8 op 0x1:(WRITE) flags 0x0\n":                                               "",
	"6,908,5140907,-;x;I/O error, dev sda, sector 8 op 0x1:(WRITE)[71]: segfault at 0\n":                                     "",
}

func TestOnlyTheKernelsOwnReadAndWriteErrorsCount(t *testing.T) {
	for record, want := range records {
		if got, ok := parse([]byte(record)); got.Device != want || ok != (want != "") {
			t.Errorf("%q gives %+v", record, got)
		}
	}
}

func FuzzParse(f *testing.F) {
	for record := range records {
		f.Add(record)
	}
	f.Fuzz(func(t *testing.T, record string) {
		got, ok := parse([]byte(record))
		if ok && (got.Device == "" || len(got.Text) > 100 || !strings.Contains(got.Text, got.Device) && !strings.HasPrefix(got.Device, "nvme") || !strings.Contains(record, got.Text)) {
			t.Errorf("%q gives %+v", record, got)
		}
	})
}
