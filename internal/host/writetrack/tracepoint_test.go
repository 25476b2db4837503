package writetrack

import (
	"strings"
	"testing"
)

const format = `name: block_rq_complete
ID: 1093
format:
	field:int common_pid;	offset:4;	size:4;	signed:1;

	field:dev_t dev;	offset:8;	size:4;	signed:0;
	field:sector_t sector;	offset:16;	size:8;	signed:0;
	field:unsigned int nr_sector;	offset:24;	size:4;	signed:0;
	field:int error;	offset:28;	size:4;	signed:1;
	field:char rwbs[8];	offset:34;	size:8;	signed:0;
`

func TestAFormatIsRefusedUnlessItsFieldsAreAsTheProgramReadsThem(t *testing.T) {
	if got, err := parseFormat([]byte(format)); err != nil || got != (tracepoint{1093, 8, 16, 24, 34}) {
		t.Errorf("got %+v, %v", got, err)
	}
	for was, is := range map[string]string{"offset:16;\tsize:8": "offset:16;\tsize:4", "nr_sector": "bytes", "ID:": "id:", "offset:8;": "offset:99999;"} {
		if got, err := parseFormat([]byte(strings.Replace(format, was, is, 1))); err == nil {
			t.Errorf("with %q, got %+v", is, got)
		}
	}
}

func FuzzTracepointFormat(f *testing.F) {
	f.Add([]byte(format))
	f.Fuzz(func(t *testing.T, text []byte) {
		if got, err := parseFormat(text); err == nil && min(got.device, got.sector, got.sectors, got.operation) < 0 {
			t.Errorf("got %+v", got)
		}
	})
}
