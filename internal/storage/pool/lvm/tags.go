package lvm

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
)

const (
	tagPrefix = "berth."
	// pendingZeroTag marks a logical volume that holds nobody's data: it is unfinished, or deleted.
	pendingZeroTag = tagPrefix + "scrap"
	thinPoolTag    = tagPrefix + "thinpool"
	// scratchSuffix ends the name of the logical volume that holds a volume's next extents while they are zeroed.
	scratchSuffix = ".next"
)

var errUntagged = errors.New("it is not a volume of berth's")

func has(lv lvm2.Volume, tag string) bool { return slices.Contains(lv.Tags, tag) }

// uniqueName has the letters and digits of a hint, and is short enough for device-mapper.
func uniqueName(hint string, most int) string {
	words := strings.FieldsFunc(strings.ToLower(hint), func(r rune) bool { return (r < 'a' || r > 'z') && (r < '0' || r > '9') })
	hint = strings.Join(words[:min(len(words), 6)], "-")
	return "berth-" + strings.TrimSuffix(hint[:min(len(hint), most)], "-") + "-" + strings.ToLower(rand.Text()[:8])
}

// newGroupName returns a name for a Pool's group, which no other machine's has.
func newGroupName(pool string) string { return uniqueName(pool, 16) }

// groupTags say whose a group is.
func groupTags(pool, node string) []string { return []string{tag("pool", pool), tag("node", node)} }

// tag writes each byte of the value that lvm would refuse as # and two hex digits.
func tag(key, value string) string {
	var b strings.Builder
	for _, c := range []byte(value) {
		if c >= 'a' && c <= 'z' || c >= 'A' && c <= 'Z' || c >= '0' && c <= '9' || strings.IndexByte("._-", c) >= 0 {
			b.WriteByte(c)
		} else {
			fmt.Fprintf(&b, "#%02X", c)
		}
	}
	return tagPrefix + key + "=" + b.String()
}

// field is one tag of a volume. Its value is a *string, *int64, *int or *bool.
type field struct {
	key   string
	value any
}

// fields are all that rebuilding a volume's record takes, beside what lvm knows.
func fields(v *ledger.Volume) []field {
	return []field{
		{"volume", &v.Name}, {"pool", &v.Pool}, {"class", &v.Class},
		{"namespace", &v.ClaimNamespace}, {"claim", &v.ClaimName}, {"fs", &v.FSType},
		{"source", &v.Source}, {"snapshot", &v.SnapshotAt}, {"spread", &v.Spread},
		{"encrypted", &v.Encrypted}, {"stripes", &v.LVM.Stripes}, {"span", &v.LVM.Span},
		{"epoch", &v.Epoch}, {"role", (*string)(&v.Role)}, {"transfer", &v.Transfer}, {"of", &v.Of}, {"hadstandby", &v.HadStandby},
		{"rollbacks", &v.Rollback.Count}, {"rollback", &v.Rollback.ID}, {"rollbackto", &v.Rollback.To}, {"rollbackwritten", &v.Rollback.Written},
		{"riops", &v.Limits.ReadIOPS}, {"wiops", &v.Limits.WriteIOPS},
		{"rbps", &v.Limits.ReadBytesPerSecond}, {"wbps", &v.Limits.WriteBytesPerSecond},
	}
}

func (f field) set(text string) (err error) {
	switch value := f.value.(type) {
	case *string:
		*value, err = url.PathUnescape(strings.ReplaceAll(text, "#", "%"))
	case *int64:
		*value, err = strconv.ParseInt(text, 10, 64)
	case *int:
		*value, err = strconv.Atoi(text)
	case *bool:
		*value, err = strconv.ParseBool(text)
	}
	return err
}

// volumeTags gives a zero value no tag.
func volumeTags(v ledger.Volume) (tags []string) {
	for _, f := range fields(&v) {
		if value := reflect.ValueOf(f.value).Elem(); !value.IsZero() {
			tags = append(tags, tag(f.key, fmt.Sprint(value)))
		}
	}
	return tags
}

// WriteLabel makes a Ready volume's tags say what next does.
// One run of lvm changes them all, so a crash leaves the old or the new.
func (b Backend) WriteLabel(ctx context.Context, v, next ledger.Volume) error {
	if _, err := b.Locate(v); err != nil {
		return err
	}
	return b.change(ctx, v.LVM.Group, func(s *session) error {
		lv, err := s.existing(v.LVM.Name)
		if err != nil {
			return err
		}
		want := volumeTags(next)
		remove := slices.DeleteFunc(slices.Clone(lv.Tags), func(t string) bool { return !describesVolume(t) || slices.Contains(want, t) })
		add := slices.DeleteFunc(want, func(t string) bool { return has(lv, t) })
		if len(add)+len(remove) == 0 {
			return nil
		}
		return s.tool.Retag(ctx, s.Name, lv.Name, add, remove)
	})
}

func describesVolume(t string) bool {
	return slices.ContainsFunc(fields(new(ledger.Volume)), func(f field) bool { return strings.HasPrefix(t, tag(f.key, "")) })
}

// roleOf returns the role that a logical volume's tags give it.
func roleOf(lv lvm2.Volume) model.Role {
	for _, t := range lv.Tags {
		if role, found := strings.CutPrefix(t, tagPrefix+"role="); found {
			return model.Role(role)
		}
	}
	return ""
}

// readTags refuses a tag of berth's that it does not know, which a later version may have written.
func readTags(tags []string) (v ledger.Volume, err error) {
	known := fields(&v)
	for _, tag := range tags {
		rest, ours := strings.CutPrefix(tag, tagPrefix)
		key, value, _ := strings.Cut(rest, "=")
		if !ours || tag == pendingZeroTag || tag == thinPoolTag {
			continue
		}
		if i := slices.IndexFunc(known, func(f field) bool { return f.key == key }); i < 0 || known[i].set(value) != nil {
			err = fmt.Errorf("its tag %s is unreadable, or %w", tag, ledger.ErrNewer)
		}
	}
	return v, err
}

// rebuild returns the record of a logical volume that has none.
func (g Group) rebuild(lv lvm2.Volume) (ledger.Volume, error) {
	v, err := readTags(lv.Tags)
	_, taken := g.State.Volumes.Lookup(v.Name)
	switch {
	case has(lv, pendingZeroTag) || has(lv, thinPoolTag) || v.Name == "":
		return v, errUntagged
	case err != nil:
		return v, err
	case taken:
		return v, fmt.Errorf("another volume has the name %q", v.Name)
	case v.Pool == "" || lv.SizeBytes <= 0 || v.LVM.Stripes < 0 || placement.CheckFilesystem(v.FSType) != nil:
		return v, errors.New("its tags describe no volume")
	}
	v.Kind, v.Phase, v.SizeBytes, v.Rebuilt = placement.LVM, ledger.Ready, lv.SizeBytes, true
	v.LVM.Group, v.LVM.Name, v.LVM.Thin = g.Name, lv.Name, lv.ThinPool != ""
	v.LVM.UnitBytes = g.layout(v.LVM).UnitBytes
	// Staging formats an encrypted volume only if its header says that it never was.
	v.Due = ledger.Due{Format: v.Encrypted, Identity: v.Source != "", Fill: true}
	return v, nil
}
