// Package smart asks a drive about its health. It is the one entry point to
// smartctl, and never wakes a drive, starts a self-test or changes a setting.
package smart

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"berth.io/berth/internal/base/command"
)

// ErrAsleep means that the drive was left alone, because it is or may be asleep.
var ErrAsleep = errors.New("it is asleep, or cannot say whether it is")

// Protocol is how to talk to a drive, in smartctl's words.
type Protocol string

// The protocols. Naming one matters: the commands by which smartctl finds it can spin a disk up.
const (
	ATA  Protocol = "sat"
	SCSI Protocol = "scsi"
	NVMe Protocol = "nvme"
	// USB leaves it to smartctl, which knows a bridge by its ID in sysfs.
	USB Protocol = "auto"
)

// Drive is a device to ask.
type Drive struct {
	Path     string
	Protocol Protocol
	// Spins keeps a drive from being asked if it cannot say whether it sleeps.
	Spins bool
}

// The bits of smartctl's exit status that matter here. The others are about the
// past, or about a command that some healthy drives lack.
const (
	exitUsage      = 1 << 0
	exitUnopened   = 1 << 1
	exitFailing    = 1 << 3
	exitPrefailure = 1 << 4

	// smartctl stops at a usage error, so it never sets another bit beside that one.
	exitAsleep      = 3
	exitMaybeAsleep = 5
)

// Read asks a drive, and fails with ErrAsleep among other errors.
func Read(ctx context.Context, d Drive) (Report, error) {
	power := fmt.Sprint("--nocheck=standby,", exitAsleep)
	if d.Spins {
		power += fmt.Sprint(",", exitMaybeAsleep)
	}
	args := []string{"--json=c", power, "--device=" + string(d.Protocol), "--health", "--attributes"}
	if d.Protocol == SCSI {
		args = append(args, "--log=error") // It holds the counts of uncorrected errors.
	}
	out, err := command.Run(ctx, "smartctl", append(args, "--", d.Path)...)
	status := 0
	if err != nil {
		if status = command.ExitStatus(err); status < 0 {
			return Report{}, err
		}
	}
	return parse(out, status)
}

// longestText bounds what is passed on of a drive's or smartctl's own words.
const longestText = 300

// Report is what a drive says of itself. A figure that it does not give is nil.
type Report struct {
	// Failure says why the drive should get no more data, or is empty.
	Failure string `json:"failure,omitempty"`
	Celsius *int   `json:"celsius,omitempty"`
	// WornPercent is how much of its rated endurance is used. It can pass 100.
	WornPercent *int `json:"wornPercent,omitempty"`
	// Remapped counts the sectors that it has replaced with spares.
	Remapped *uint64 `json:"remapped,omitempty"`
	// Uncorrected counts, over its life, the errors that it could not correct.
	Uncorrected *uint64 `json:"uncorrected,omitempty"`
}

type output struct {
	Smartctl struct {
		Messages []struct{ String string }
	}
	Status struct {
		Passed *bool
		SCSI   struct {
			Text string `json:"ie_string"`
		}
	} `json:"smart_status"`
	Temperature struct{ Current *int }
	ATA         struct{ Table []attribute } `json:"ata_smart_attributes"`
	NVMe        *struct {
		Warning     uint8   `json:"critical_warning"`
		Worn        *int    `json:"percentage_used"`
		MediaErrors *uint64 `json:"media_errors"`
	} `json:"nvme_smart_health_information_log"`
	SCSIRemapped *uint64 `json:"scsi_grown_defect_list"`
	SCSIWorn     *int    `json:"scsi_percentage_used_endurance_indicator"`
	SCSIErrors   map[string]struct {
		Uncorrected uint32 `json:"total_uncorrected_errors"`
	} `json:"scsi_error_counter_log"`
}

type attribute struct {
	Name       string
	WhenFailed string `json:"when_failed"`
	Flags      struct{ Prefailure bool }
	Raw        struct{ Value uint64 }
}

// parse reads smartctl's JSON, which is valid whatever its exit status.
func parse(text []byte, status int) (Report, error) {
	if status == exitAsleep || status == exitMaybeAsleep {
		return Report{}, ErrAsleep
	}
	var out output
	// One field of another type, such as a count too great for 64 bits, spoils no other.
	err := json.Unmarshal(text, &out)
	if _, partial := errors.AsType[*json.UnmarshalTypeError](err); partial {
		err = nil
	}
	condemned := status&(exitFailing|exitPrefailure) != 0
	switch {
	case condemned:
	case err != nil:
		return Report{}, fmt.Errorf("smartctl ended with %d, and printed no JSON (7.3 or later is needed): %w", status, err)
	case status&(exitUsage|exitUnopened) != 0, out.Status.Passed == nil:
		return Report{}, fmt.Errorf("smartctl ended with %d: %s", status, out.complaint())
	}
	report := Report{Celsius: out.Temperature.Current, WornPercent: out.SCSIWorn, Remapped: out.SCSIRemapped}
	signs := slices.Concat(out.readATA(&report), out.readNVMe(&report), out.readSCSI(&report))
	// Heat alone fails an NVMe drive's own assessment, and passes.
	onlyHot := out.NVMe != nil && out.NVMe.Warning == nvmeTemperature
	if len(signs) == 0 && !onlyHot && (condemned || !*out.Status.Passed) {
		signs = []string{"it fails its own health assessment"}
	}
	report.Failure = tidy(strings.Join(signs, ", "))
	return report, nil
}

func (out output) complaint() string {
	var messages []string
	for _, m := range out.Smartctl.Messages {
		messages = append(messages, m.String)
	}
	return cmp.Or(tidy(strings.Join(messages, "; ")), "the drive gives no health assessment")
}

// readATA goes by names, since makers give one number different meanings.
func (out output) readATA(report *Report) (signs []string) {
	for _, a := range out.ATA.Table {
		if a.WhenFailed == "now" && a.Flags.Prefailure {
			signs = append(signs, "its attribute "+a.Name+" has reached its threshold")
		}
		// Some makers keep other figures in the upper bytes.
		switch count := a.Raw.Value & 0xffff; a.Name {
		case "Reallocated_Sector_Ct":
			report.Remapped = &count
		case "Reported_Uncorrect":
			report.Uncorrected = &count
		case "Current_Pending_Sector":
			if count > 0 {
				signs = append(signs, fmt.Sprintf("it cannot read %d of its sectors", count))
			}
		}
	}
	return signs
}

const nvmeTemperature = 1 << 1

func (out output) readNVMe(report *Report) (signs []string) {
	if out.NVMe == nil {
		return nil
	}
	report.WornPercent, report.Uncorrected = out.NVMe.Worn, out.NVMe.MediaErrors
	for bit, sign := range []string{
		0: "its spare blocks are nearly used up", 2: "its reliability is degraded", 3: "it has become read-only", 4: "its power-loss protection has failed",
	} {
		if sign != "" && out.NVMe.Warning&(1<<bit) != 0 {
			signs = append(signs, sign)
		}
	}
	return signs
}

func (out output) readSCSI(report *Report) []string {
	if len(out.SCSIErrors) > 0 {
		report.Uncorrected = new(uint64)
		for _, counts := range out.SCSIErrors {
			*report.Uncorrected += uint64(counts.Uncorrected)
		}
	}
	if passed := out.Status.Passed; passed != nil && !*passed && tidy(out.Status.SCSI.Text) != "" {
		return []string{"it reports " + out.Status.SCSI.Text}
	}
	return nil
}

// tidy makes outside words fit for one line of a table, an event or a log.
func tidy(text string) string {
	words := strings.FieldsFunc(text, func(r rune) bool { return !unicode.IsGraphic(r) || unicode.IsSpace(r) })
	return fmt.Sprintf("%.*s", longestText, strings.Join(words, " "))
}
